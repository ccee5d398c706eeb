"""Where Debian's archive may be. This package names no mirror: the user or the host's own tools do."""

import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from urllib.parse import urlsplit

from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import Progress
from zeish_kernel.errors import HostError, ImageError
from zeish_kernel.images.oci import sources
from zeish_kernel.images.scratch import scratch
from zeish_kernel.indexes import apt

SUITE = "trixie"
_RELEASES = {"bullseye", "bookworm", "trixie", "forky", "duke", "sid"}
_ALIASES = {"oldstable", "stable", "testing", "unstable"}


@dataclass(frozen=True)
class Candidate:
    """URLs, which may hold a login. Only a signature tells Debian's archive from a vendor's."""

    main: str
    security: tuple[str, ...] = ()


def candidates(home: Home, progress: Progress) -> Iterator[Candidate]:
    """The likeliest first."""
    if url := os.environ.get("ZEISH_DEBIAN_MIRROR"):
        security = os.environ.get("ZEISH_DEBIAN_SECURITY_MIRROR", "").rstrip("/")
        if not all(each.startswith(("http://", "https://")) for each in (url, security or url)):
            raise HostError("A Debian mirror must be an http or https URL", "correct ZEISH_DEBIAN_MIRROR")
        yield Candidate(url.rstrip("/"), (security,) if security else ())
        return
    yield from from_sources(apt.sources())
    if url := apt.tool_default():
        yield Candidate(url, (f"{url}-security",))
    yield from _from_debians_image(home, progress)


def is_named() -> bool:
    """Whether there is a candidate that is likely to be one, with no download."""
    own = any(candidate.security for candidate in from_sources(apt.sources()))
    return bool(os.environ.get("ZEISH_DEBIAN_MIRROR") or own or apt.tool_default())


def from_sources(listed: Iterable[apt.Source]) -> list[Candidate]:
    main: list[tuple[bool, bool, str]] = []
    security: list[tuple[bool, bool, str]] = []
    for url, suite, components in listed:
        url, release = url.rstrip("/"), suite.removesuffix("-security")
        if (
            release in _RELEASES | _ALIASES
            and "main" in components.split()
            and url.startswith(("http://", "https://"))
        ):
            is_unusual = "debian" not in urlsplit(url).path
            (main if release == suite else security).append((is_unusual, release in _ALIASES, url))

    def ranked(found: list[tuple[bool, bool, str]]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(url for *_, url in sorted(found, key=lambda each: each[:2])))

    return [Candidate(url, ranked(security)) for url in ranked(main)]


def _from_debians_image(home: Home, progress: Progress) -> list[Candidate]:
    if not shutil.which("skopeo"):
        return []
    with scratch(home) as folder:
        try:
            base = sources.load(home, f"debian:{SUITE}-slim", folder, progress)
        except ImageError as error:
            progress(str(error))
            return []
        return from_sources(
            apt.parse((base.tree.read("etc/apt/sources.list.d/debian.sources") or b"").decode())
        )
