"""Writes the archives that Linux unpacks as an initramfs."""

import stat
from collections.abc import Mapping

FOLDER, PROGRAM, FILE = stat.S_IFDIR | 0o755, stat.S_IFREG | 0o755, stat.S_IFREG | 0o644


def cpio(entries: list[tuple[str, int, bytes]]) -> bytes:
    """An archive in the `newc` form that Linux unpacks. An entry is a name, a mode and content."""
    archive = bytearray()
    for inode, (name, mode, content) in enumerate([*entries, ("TRAILER!!!", 0, b"")], 1):
        label = name.encode() + b"\0"
        fields = (inode, mode, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(label), 0)
        for piece in (b"070701" + b"".join(b"%08X" % field for field in fields) + label, content):
            archive += piece
            archive += bytes(-len(archive) % 4)
    return bytes(archive)


def of_programs(programs: Mapping[str, bytes]) -> bytes:
    """An archive of `/dev` and these executable files."""
    return cpio([("dev", FOLDER, b""), *((name, PROGRAM, content) for name, content in programs.items())])
