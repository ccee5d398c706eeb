"""The initramfs: busybox, the modules that a guest needs, and this release's guest code."""

from collections.abc import Iterator
from functools import cache
from hashlib import sha256
from pathlib import Path

import zeish_guest
from zeish_kernel.base.cpio import FILE, FOLDER, PROGRAM, cpio
from zeish_kernel.images.records import Image, Linux

_GUEST = Path(zeish_guest.__file__).parent


@cache
def sources() -> dict[str, bytes]:
    paths = sorted([*_GUEST.glob("*.py"), *_GUEST.glob("[a-z]*/*.py"), _GUEST / "boot.sh"])
    return {str(path.relative_to(_GUEST.parent)): path.read_bytes() for path in paths}


def code_digest() -> str:
    return sha256(b"\0".join(sources().values())).hexdigest()


def _entries(linux: Linux, image: Image) -> Iterator[tuple[str, int, bytes]]:
    packages = sorted({f"lib/{Path(name).parent}" for name in sources()})
    for folder in ("dev", "proc", "image", "disk", "root", "modules", "lib", *packages):
        yield folder, FOLDER, b""
    yield "init", PROGRAM, sources()["zeish_guest/boot.sh"]
    yield "busybox", PROGRAM, linux.busybox.read_bytes()
    yield "python", FILE, image.python.encode()
    for order, module in enumerate(linux.modules):
        yield f"modules/{order:02}-{module.name}", FILE, module.read_bytes()
    for name, source in sources().items():
        yield f"lib/{name}", FILE, source


def build(linux: Linux, image: Image) -> bytes:
    return cpio(list(_entries(linux, image)))
