"""The cpio archive that a build's machine boots from."""

from collections.abc import Mapping
from pathlib import Path


def pack(programs: Mapping[str, bytes], out: Path) -> None:
    """Write executable files, all in the root folder, in the `newc` format."""
    with out.open("wb") as stream:
        for inode, (name, content) in enumerate([*programs.items(), ("TRAILER!!!", b"")], 1):
            fields = (inode, 0o100755, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0)
            header = "070701" + "".join(f"{field:08x}" for field in fields) + name + "\0"
            for part in (header.encode(), content):
                stream.write(part + bytes(-len(part) % 4))
