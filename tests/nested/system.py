"""The nested host's root filesystem: copies of this machine's programs, Python and venv, at their own paths.

It is an uncompressed squashfs on a block device. That needs no file server and no root, and an emulated
CPU reads it with the least work. File times are kept, so `.pyc` files stay valid.
"""

import hashlib
import io
import lzma
import os
import re
import shutil
import stat
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from nested import CACHE
from zeish_kernel.base.locks import locked
from zeish_kernel.images.records import Linux

REQUIRED = {
    "qemu-system-x86_64": "qemu-system-x86",
    "qemu-storage-daemon": "qemu-system-common",
    "qemu-img": "qemu-utils",
    "fusermount3": "fuse3",
    "mke2fs": "e2fsprogs",
    "mksquashfs": "squashfs-tools",
}
# Copied when this machine has them. Busybox supplies the ordinary shell tools.
OPTIONAL = (
    *("sh", "bash", "cp", "env", "mount", "umount", "setpriv", "unshare", "nsenter", "prlimit", "strace"),
    *("bwrap", "nft", "ip", "tc", "pasta", "slirp4netns"),
    *("e2fsck", "debugfs", "mkfs.ext4", "unsquashfs", "sqfstar"),
)
# Wheels and the C library open these by name at run time, so no program's list of libraries has them.
OPENED_LATER = (
    "libstdc++.so.6",
    "libgcc_s.so.1",
    "libpthread.so.0",
    "libdl.so.2",
    "librt.so.1",
    "libutil.so.1",
)
# Large parts of the venv that nothing there uses.
LEFT_OUT = {"babel", "jupyterlab", "mypy", "mypyc", "notebook", "playwright", "plotly", "ray"}
# What QEMU's `microvm` boots with.
FIRMWARE = [
    f"/usr/share/qemu/{name}" for name in ("qboot.rom", "kvmvapic.bin", "linuxboot_dma.bin", "pvh.bin")
]

FILES = {
    "/etc/passwd": "root:x:0:0::/root:/bin/sh\ntester:x:1000:1000::/disk/tester:/bin/sh\n",
    "/etc/group": "root:x:0:\nkvm:x:36:tester\nfuse:x:37:tester\nnetdev:x:38:tester\ntester:x:1000:\n",
    "/etc/hosts": "127.0.0.1 localhost nested\n",
}


def program(name: str) -> Path | None:
    found = shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"]))
    return Path(found) if found else None


def root_filesystem(linux: Linux) -> Path:
    """The squashfs file, rebuilt only when a program, an installed package or the kernel has changed."""
    programs = {name: path for name in (*REQUIRED, *OPTIONAL) if (path := program(name))}
    if missing := [package for name, package in REQUIRED.items() if name not in programs]:
        raise RuntimeError(f"The nested host needs more packages: apt-get install {' '.join(missing)}")
    installed = Path(sysconfig.get_path("purelib")).glob("*.dist-info")
    stamps = [(str(path), path.stat().st_mtime) for path in sorted([*programs.values(), *installed])]
    key = repr((stamps, linux.release, sys.version, Path(__file__).read_bytes()))
    image = CACHE / f"root-{hashlib.sha256(key.encode()).hexdigest()[:16]}.squashfs"
    CACHE.mkdir(parents=True, exist_ok=True)
    with locked(CACHE / "root.lock"):
        if not image.exists():
            for stale in CACHE.glob("root-*"):
                stale.unlink()
            _build(image.with_suffix(".part"), linux, programs)
            image.with_suffix(".part").replace(image)
    return image


def _build(image: Path, linux: Linux, programs: dict[str, Path]) -> None:
    options = ["-tar", "-noI", "-noD", "-noF", "-no-duplicates", "-no-xattrs", "-quiet", "-no-progress"]
    options += ["-root-mode", "755", "-all-root"]
    with (
        subprocess.Popen([programs["mksquashfs"], "-", image, *options], stdin=subprocess.PIPE) as packer,
        tarfile.open(fileobj=packer.stdin, mode="w|", format=tarfile.GNU_FORMAT, bufsize=1 << 16) as archive,
    ):
        tree = _Tree(archive)
        for name, text in FILES.items():
            tree.write(name, text.encode(), 0o644)
        for name, path in programs.items():
            mode = 0o4755 if name == "fusermount3" else 0o755
            tree.write(f"/usr/bin/{name}", path.read_bytes(), mode)
        tree.write("/usr/bin/busybox", linux.busybox.read_bytes(), 0o755)
        for applet in subprocess.check_output([linux.busybox, "--list"], text=True).split():
            tree.link(f"/usr/bin/{applet}", "busybox")
        for folder in ("/bin", "/sbin", "/usr/sbin"):
            tree.link(folder, "/usr/bin")
        for path in (*_python(), *_libraries(programs.values()), *map(Path, FIRMWARE)):
            tree.copy(path)
        _add_modules(tree, linux)
    if packer.returncode:
        raise RuntimeError("mksquashfs failed on the nested host's root filesystem; it needs version 4.5.")


def _python() -> Iterator[Path]:
    """The interpreter, its standard library and the venv."""
    yield Path(sys.executable)
    stdlib = Path(sysconfig.get_path("stdlib"))
    trees = [stdlib, packages := Path(sysconfig.get_path("purelib"))]
    if sys.prefix != sys.base_prefix:
        trees = [stdlib, Path(sys.prefix)]
    for top in trees:
        for folder, folders, files in os.walk(top):
            if folder == str(stdlib):
                folders[:] = set(folders) - {"site-packages", "test", "idlelib"}
            elif folder == str(packages):
                folders[:] = set(folders) - LEFT_OUT
            yield from (Path(folder, name) for name in files)


def _libraries(programs: Iterable[Path]) -> set[Path]:
    extensions = Path(sysconfig.get_path("stdlib"), "lib-dynload").glob("*.so")
    listing = subprocess.run(["ldd", sys.executable, *programs, *extensions], capture_output=True, text=True)
    found = {Path(path) for path in re.findall(r"(/\S+) \(0x", listing.stdout)}
    beside_libc = next(path.parent for path in found if path.name == "libc.so.6")
    return found | {beside_libc / name for name in OPENED_LATER if (beside_libc / name).exists()}


def _add_modules(tree: "_Tree", linux: Linux) -> None:
    """Every module, unpacked and indexed, so that the kernel loads what nftables asks for."""
    source = next(linux.package_root.glob(f"**/lib/modules/{linux.release}"))
    with tempfile.TemporaryDirectory() as scratch:
        modules = Path(scratch, "lib/modules", linux.release)
        modules.mkdir(parents=True)
        for path in source.rglob("*.ko*"):
            content = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
            (modules / path.name.removesuffix(".xz")).write_bytes(content)
        subprocess.run([linux.busybox, "depmod", "-b", scratch, linux.release], check=True)
        for path in modules.iterdir():
            tree.write(f"/lib/modules/{linux.release}/{path.name}", path.read_bytes(), 0o644)


class _Tree:
    """Fills a tar stream with files that everyone may read. The first entry for a path wins."""

    def __init__(self, archive: tarfile.TarFile) -> None:
        self._archive = archive
        self._seen = {"/"}

    def copy(self, path: Path) -> None:
        """Add this machine's `path`. The folders above it become real folders, whatever they are here."""
        if path.is_symlink() and path.exists() and path.name.startswith("python"):
            # Python finds its standard library by following these links.
            self.link(str(path), str(path.resolve()))
            path = path.resolve()
        if path.is_file():
            status = path.stat()
            mode = 0o755 if status.st_mode & stat.S_IXUSR else 0o644
            self.write(str(path), path.read_bytes(), mode, int(status.st_mtime))

    def write(self, path: str, content: bytes, mode: int, mtime: int = 0) -> None:
        if entry := self._entry(path, tarfile.REGTYPE, mode):
            entry.size, entry.mtime = len(content), mtime
            self._archive.addfile(entry, io.BytesIO(content))

    def link(self, path: str, target: str) -> None:
        if entry := self._entry(path, tarfile.SYMTYPE, 0o777):
            entry.linkname = target
            self._archive.addfile(entry)

    def _entry(self, path: str, kind: bytes, mode: int) -> tarfile.TarInfo | None:
        path = os.path.normpath(path)
        if path in self._seen:
            return None
        self._seen.add(path)
        if parent := self._entry(os.path.dirname(path), tarfile.DIRTYPE, 0o755):
            self._archive.addfile(parent)
        entry = tarfile.TarInfo(path.lstrip("/"))
        entry.type, entry.mode = kind, mode
        return entry
