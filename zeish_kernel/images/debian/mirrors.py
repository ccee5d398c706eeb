"""Which Debian mirror to use. This package names none: the user or the host's own tools do."""

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from debian.deb822 import Deb822

from zeish_kernel.base import host_packages
from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import Progress
from zeish_kernel.base.text import host_setting
from zeish_kernel.errors import HostError, ImageError
from zeish_kernel.images.oci import sources
from zeish_kernel.images.scratch import scratch

SUITE = "trixie"
APT_FOLDER = Path("/etc/apt")
_PYTHON_APT = r"^BaseURI: (https?://\S+/debian)/?$"
TOOL_DEFAULTS = (
    # Ubuntu has one of these. python-apt 3 renamed the file.
    ("/usr/share/python-apt/templates/debian.info", _PYTHON_APT),
    ("/usr/share/python-apt/templates/Debian.info", _PYTHON_APT),
    ("/usr/sbin/debootstrap", r'^DEF_MIRROR="(https?://\S+)"'),
    ("/usr/bin/debootstrap", r'^DEF_MIRROR="(https?://\S+)"'),
    ("/usr/bin/mmdebstrap", r"""["'](https?://[\w.]+/debian)["']"""),
)
_RELEASES = {"bullseye", "bookworm", "trixie", "forky", "duke", "sid"}
# Every vendor's repository has a "stable", so these count only under Debian's usual folder.
_ALIASES = {"oldstable", "stable", "testing", "unstable"}
_ONE_LINE = re.compile(r"^\s*deb\s+(?:\[[^]]*\]\s+)?(\S+)\s+(\S+)[ \t]+([^#\n]*)", re.MULTILINE)


@dataclass(frozen=True)
class Mirrors:
    """URLs, which may hold a login."""

    main: str
    security: str | None = None

    def suites(self) -> list[tuple[str, str]]:
        return [(self.main, SUITE), *([(self.security, f"{SUITE}-security")] if self.security else [])]


def choose(home: Home, progress: Progress) -> Mirrors:
    if url := os.environ.get("ZEISH_DEBIAN_MIRROR"):
        security = os.environ.get("ZEISH_DEBIAN_SECURITY_MIRROR", "").rstrip("/")
        if not all(each.startswith(("http://", "https://")) for each in (url, security or url)):
            raise HostError("A Debian mirror must be an http or https URL", "correct ZEISH_DEBIAN_MIRROR")
        return Mirrors(url.rstrip("/"), security or None)
    found = from_sources(_host_lists()) or _from_tools() or _from_debians_image(home, progress)
    if found is None:
        raise HostError(
            "This host names no Debian mirror to get the guest's Linux from",
            f"{host_packages.cure([host_packages.DEBOOTSTRAP])}, whose default is then used, "
            "or set ZEISH_DEBIAN_MIRROR to one (the URL that holds dists/ and pool/)",
        )
    return found


def is_named() -> bool:
    """Whether `choose` finds one with no download."""
    return bool(os.environ.get("ZEISH_DEBIAN_MIRROR") or from_sources(_host_lists()) or _from_tools())


def configured() -> list[str]:
    """The URL of every apt repository that this host names."""
    urls = [url for text in _host_lists() for url, _, _ in _sources(text)]
    urls += [os.environ.get(f"ZEISH_DEBIAN{kind}_MIRROR", "") for kind in ("", "_SECURITY")]
    urls += [default.main] if (default := _from_tools()) else []
    return [url for url in urls if url.startswith(("http://", "https://"))]


def from_sources(lists: list[str]) -> Mirrors | None:
    """Debian's own archive among apt source lists of either format."""
    main: list[tuple[bool, str]] = []
    security: list[tuple[bool, str]] = []
    for text in lists:
        for url, suite, components in _sources(text):
            url, release = url.rstrip("/"), suite.removesuffix("-security")
            usual = urlsplit(url).path in ("/debian", "/debian-security")
            is_debian = release in _RELEASES or (usual and release in _ALIASES)
            if is_debian and "main" in components.split() and url.startswith(("http://", "https://")):
                (main if release == suite else security).append((not usual, url))
    if not main:
        return None
    # Vendors use Debian's release names too. The first under the usual folder wins.
    return Mirrors(*(min(urls, key=lambda each: each[0])[1] for urls in (main, security) if urls))


def without_login(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def _host_lists() -> list[str]:
    files = [APT_FOLDER / "sources.list", *sorted(APT_FOLDER.glob("sources.list.d/*"))]
    return [host_setting(file) for file in files if file.suffix in (".list", ".sources")]


def _sources(text: str) -> Iterator[tuple[str, str, str]]:
    yield from _ONE_LINE.findall(text)
    for stanza in Deb822.iter_paragraphs(text.splitlines(), use_apt_pkg=False):
        if "deb" in stanza.get("Types", "").split() and stanza.get("Enabled", "yes") != "no":
            for url in stanza.get("URIs", "").split():
                for suite in stanza.get("Suites", "").split():
                    yield url, suite, stanza.get("Components", "")


def _from_tools() -> Mirrors | None:
    for file, pattern in TOOL_DEFAULTS:
        if match := re.search(pattern, host_setting(Path(file)), re.MULTILINE):
            return Mirrors(match[1], f"{match[1]}-security")
    return None


def _from_debians_image(home: Home, progress: Progress) -> Mirrors | None:
    if not shutil.which("skopeo"):
        return None
    with scratch(home) as folder:
        try:
            base = sources.load(home, f"debian:{SUITE}-slim", folder, progress)
        except ImageError as error:
            progress(str(error))
            return None
        return from_sources([(base.tree.read("etc/apt/sources.list.d/debian.sources") or b"").decode()])
