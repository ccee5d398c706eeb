"""The guest's Linux. It is fetched once for a home."""

import contextlib
import hashlib
from pathlib import Path

from zeish_kernel.base.home import Home
from zeish_kernel.base.locks import locked
from zeish_kernel.base.progress import Progress, quiet
from zeish_kernel.errors import ImageError
from zeish_kernel.images import stored
from zeish_kernel.images.records import Linux


def ensure(home: Home, progress: Progress = quiet) -> Linux:
    folder = home.folder("linux")
    if found := _load(folder):
        return found
    with locked(folder / "lock", waiting=lambda: progress("Waiting for another process to fetch Linux")):
        if found := _load(folder):
            return found
        from zeish_kernel.images.debian import kernel

        release, modules = kernel.install(home, folder, progress)
        stored.save(folder / "current.json", {"release": release, "modules": modules})
        return _describe(folder, release, modules)


def damaged_files(found: Linux) -> list[Path]:
    """Those that differ from when they were first used. A boot is rare, so each reads them all."""
    folder = found.vmlinux.parent
    digests = {}
    for path in (found.vmlinux, found.busybox, *found.modules):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            digests[str(path.relative_to(folder))] = hashlib.file_digest(file, "sha256").hexdigest()
    with locked(folder.parent / "lock"):
        if not (record := stored.load(folder / "digests.json")):
            stored.save(folder / "digests.json", record := digests)
    return [folder / name for name, digest in record.items() if digests.get(name) != digest]


def verified(home: Home, progress: Progress = quiet) -> Linux:
    """Like `ensure`, for a Linux that is about to boot."""
    if damaged := damaged_files(found := ensure(home, progress)):
        raise ImageError(f"{damaged[0]} is damaged", "run `zeish check --repair`, and it is fetched again")
    return found


def fetched(home: Home) -> Linux | None:
    return _load(home.folder("linux"))


def _load(folder: Path) -> Linux | None:
    record = stored.load(folder / "current.json")
    found = _describe(folder, **record) if record else None
    return found if found and found.vmlinux.exists() else None


def _describe(folder: Path, release: str, modules: list[str]) -> Linux:
    folder /= release
    files = tuple(folder / "modules" / f"{name}.ko" for name in modules)
    return Linux(release, folder / "vmlinux", folder / "busybox", files, folder / "package")
