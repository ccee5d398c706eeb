"""A tree as a squashfs file, and back, through squashfs-tools. Neither way needs root."""

import contextlib
import os
import re
import stat
import subprocess
import tempfile
from pathlib import Path
from typing import IO

from zeish_kernel.base.programs import require
from zeish_kernel.errors import ImageError
from zeish_kernel.images.programs import last_words
from zeish_kernel.images.tree import Extent, Node, Tree

_KINDS = {b"D": stat.S_IFDIR, b"R": stat.S_IFREG, b"S": stat.S_IFLNK, b"I": stat.S_IFIFO}
_ENTRY = re.compile(rb"((?:\\.|[^\\ ])+) (\w) (.*)\n", re.DOTALL)


def packer() -> str:
    return require("sqfstar", "squashfs-tools (4.5 or later)", "Building an image")


def write(tree: Tree, out: Path) -> None:
    """Nothing is compressed: an emulated guest would pay for that at every import."""
    command = [packer(), "-quiet", "-no-progress", "-noI", "-noD", "-noF", "-noX", "-mem", "256M"]
    command += ["-root-mode", "755", "-root-uid", "0", "-root-gid", "0", str(out)]
    with tempfile.TemporaryFile(dir=out.parent) as log:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)
        assert process.stdin
        # If the pipe breaks, the exit status and the log say why.
        with contextlib.suppress(BrokenPipeError), process:
            tree.write_tar(process.stdin)
        if process.wait():
            log.seek(0)
            raise ImageError(
                f"sqfstar couldn't pack the image ({last_words(log.read(), 2)})", "check the free disk space"
            )


def read(image: Path, folder: Path) -> Tree:
    """Read an image by way of a pseudo file in `folder`, which keeps the owners that unpacking would lose."""
    pseudo = folder / "base.pseudo"
    program = require("unsquashfs", "squashfs-tools (4.5 or later)", "Building on an image")
    done = subprocess.run([program, "-no-progress", "-pf", pseudo, image], capture_output=True)
    if done.returncode:
        raise ImageError(f"The base image can't be read ({last_words(done.stderr)})", "build it again")
    with pseudo.open("rb") as stream:
        entries = _entries(stream)
        data = stream.tell()
    tree = Tree()
    for name, code, rest in entries:
        if code == b"L":
            tree.link(name, _unescape(rest))
        elif code in _KINDS and name != "/":
            mtime, mode, uid, gid, *more = rest.split(b" ", 4)
            node = Node(_KINDS[code], int(mode, 8), int(uid), int(gid), int(mtime))
            if code == b"R":
                size, offset = more[0].split()[:2]
                node.content = Extent(pseudo, data + int(offset), int(size))
            elif code == b"S":
                node.target = os.fsdecode(more[0])
            elif code == b"I" and more[0] != b"f":
                continue
            tree.put(name, node)
    return tree


def _entries(stream: IO[bytes]) -> list[tuple[str, bytes, bytes]]:
    entries, pending = [], b""
    while line := stream.readline():
        if line.startswith(b"# START OF DATA"):
            stream.readline()
            break
        # A newline in a name is not escaped, so an entry may span lines.
        pending += line
        if match := _ENTRY.fullmatch(pending):
            entries.append((_unescape(match[1]), match[2], match[3]))
            pending = b""
    if pending.strip(b"#\n"):
        raise ImageError("The base image has a link whose target holds a newline", "build from its source")
    return entries


def _unescape(name: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\(.)", rb"\1", name, flags=re.DOTALL))
