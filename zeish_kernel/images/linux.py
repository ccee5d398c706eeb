"""The guest's Linux. It is fetched once for a home."""

from pathlib import Path

from zeish_kernel.base.home import Home
from zeish_kernel.base.locks import locked
from zeish_kernel.base.progress import Progress, quiet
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


def _load(folder: Path) -> Linux | None:
    record = stored.load(folder / "current.json")
    found = _describe(folder, **record) if record else None
    return found if found and found.vmlinux.exists() else None


def _describe(folder: Path, release: str, modules: list[str]) -> Linux:
    folder /= release
    files = tuple(folder / "modules" / f"{name}.ko" for name in modules)
    return Linux(release, folder / "vmlinux", folder / "busybox", files, folder / "package")
