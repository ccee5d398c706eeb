"""The users and groups that an image lists."""

from dataclasses import dataclass

from zeish_kernel.errors import ImageError
from zeish_kernel.images.tree import Tree


@dataclass(frozen=True)
class Account:
    uid: int
    gid: int
    groups: tuple[int, ...] = ()
    home: str = "/"


ROOT = Account(0, 0, home="/root")


def find(tree: Tree, user: str) -> Account:
    """`user` is OCI's `USER`: a name or a number, and perhaps a colon and a group."""
    name, _, group = user.partition(":")
    name = name or "root"
    groups = _rows(tree, "group", 4)
    row = next((row for row in _rows(tree, "passwd", 6) if name in (row[0], row[2]) and _is_id(row[3])), None)
    if row:
        joined = [int(each[2]) for each in groups if row[0] in each[3].split(",")]
        account = Account(int(row[2]), int(row[3]), tuple(sorted({int(row[3]), *joined})), row[5] or "/")
    elif name in ("root", "0"):
        account = ROOT
    elif _is_id(name):
        account = Account(int(name), 0)
    else:
        raise ImageError(
            f"The user {name!r} is not in the image's /etc/passwd", "add it first, as with useradd"
        )
    if not group:
        return account
    gid = next((row[2] for row in groups if row[0] == group), "0" if group == "root" else group)
    if not _is_id(gid):
        raise ImageError(
            f"The group {group!r} is not in the image's /etc/group", "add it first, as with groupadd"
        )
    return Account(account.uid, int(gid), (int(gid),), account.home)


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) <= 10 and int(text) < 2**32 - 1


def _rows(tree: Tree, name: str, fields: int) -> list[list[str]]:
    node = tree.get(f"etc/{name}")
    start = next(node.content.chunks(), b"") if node and node.content else b""
    rows = (line.split(":") for line in start.decode(errors="replace").splitlines() if "\0" not in line)
    return [row for row in rows if len(row) >= fields and _is_id(row[2])]
