"""The host's side of `%vm keep`. A guest can ask for it, so it supplies only names and versions."""

from __future__ import annotations

import asyncio
import re
import threading

from zeish_kernel.base.fields import Fields
from zeish_kernel.errors import ImageError, RequestRefused
from zeish_kernel.images import catalog
from zeish_kernel.images.build import builder
from zeish_kernel.images.build.recipes import Recipe
from zeish_kernel.images.projects import Project
from zeish_kernel.kernel.message import Json
from zeish_kernel.kernel.session import Session
from zeish_kernel.magics.state import MagicsState
from zeish_kernel.magics.views import markup
from zeish_kernel.workspace import reports

MOST_PACKAGES = 500
MOST_BUILDS = 10
_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,98}[A-Za-z0-9])?")
_VERSION = re.compile(r"[0-9]([A-Za-z0-9.!+]{0,62}[A-Za-z0-9])?")
# pip would look for a file of such a name.
_ARCHIVE = re.compile(r".*\.(whl|zip|t(ar|gz|bz|xz|lz)|gz|bz2|xz|lz|lzma)", re.I)


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def checked(pins: list[str]) -> dict[str, str]:
    """Versions by name, from lines such as `name==1.0`."""
    if len(pins) > MOST_PACKAGES:
        raise RequestRefused(
            f"%vm keep takes at most {MOST_PACKAGES} packages", "use `zeish install --project`"
        )
    versions = {}
    for pin in pins:
        name, _, version = pin.partition("==")
        if not (_NAME.fullmatch(name) and _VERSION.fullmatch(version)) or _ARCHIVE.fullmatch(pin):
            raise RequestRefused(
                f"{markup.one_line(pin, 80)!r} is no package's name and version", "uninstall it"
            )
        versions[_canonical(name)] = version
    return versions


async def keep(magics: MagicsState, session: Session, fields: Fields) -> Json:
    runtime, plain = session.runtime, session.runtime.settings.image
    if not (project := runtime.project):
        raise RequestRefused(
            "%vm keep works only in a notebook whose machine runs on this host and doesn't start from a snapshot",
            "make an image with `zeish image build NAME --pip PACKAGE` where the machines run",
        )
    if not runtime.may_keep:
        raise RequestRefused(
            "%vm keep runs packages' code with access to the internet, which `network` doesn't give this kernel",
            "list them in requirements.txt, and run `zeish install --project` in a terminal",
        )
    before = await asyncio.to_thread(project.kept, plain)
    added = checked(fields.texts("added", 10_000))
    kept = before | added
    if before and session.machine.platform.image == catalog.find(runtime.home, project.kept_image).id:
        magics.kept |= before.keys()
    # A package that this machine never had, as one that another kernel has kept since, isn't dropped.
    uninstalled = magics.kept - set(map(_canonical, fields.texts("present", 10_000)))
    kept = {name: version for name, version in kept.items() if name not in uninstalled}
    if elsewhere := fields.texts("from_elsewhere", 10_000):
        session.default.say(f"Not kept, as pip didn't install them from an index: {reports.some(elsewhere)}.")
    if kept == before:
        magics.kept |= added.keys()
        return markup.line("Nothing new to keep for", project.root.name)
    if magics.builds >= MOST_BUILDS:
        raise RequestRefused(f"A kernel keeps packages at most {MOST_BUILDS} times", "start another kernel")
    magics.builds += 1
    await _build(project, plain, kept, session)
    magics.kept |= added.keys()
    names = reports.some([f"{name} {version}" for name, version in kept.items()]) or "no package"
    return markup.line("Kept", names, f"for later kernels of {project.root}")


async def _build(project: Project, plain: str, kept: dict[str, str], session: Session) -> None:
    interrupted = threading.Event()

    def progress(step: str) -> None:
        if interrupted.is_set():
            raise ImageError("The build was interrupted.")
        session.runtime.progress(step)

    def build() -> None:
        if not kept:
            return catalog.remove(project.home, project.kept_image)
        base = catalog.find(project.home, plain)
        pins = tuple(f"{name}=={version}" for name, version in kept.items())
        builder.build(project.home, project.kept_image, Recipe(plain, pins=pins), progress)
        project.update(kept=kept, kept_on=base.id)

    try:
        await asyncio.to_thread(build)
    finally:
        interrupted.set()
