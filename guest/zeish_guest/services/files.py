"""Single files and folders, for the SDK. A relative path starts at the working folder."""

from __future__ import annotations

import contextlib
import errno
import grp
import os
import pwd
import re
import shutil
import stat
from collections.abc import Iterator
from itertools import islice
from pathlib import PurePosixPath
from typing import Any

from zeish_guest import bulk, paths
from zeish_guest.sandboxd import processes
from zeish_guest.sandboxd.calls import Call, Refused, service

_CHUNK = 256 << 10
_MAX_ENTRIES = 50_000
_METADATA = "user.e2b."
"""The extended attributes in which E2B's programs expect a file's metadata."""
DRAFT = re.compile(r"\.zeish-[0-9a-f]{12}(?P<replacing>~?)")
"""The name of a file that is being written."""


def _path(call: Call, name: str = "path", *, creating: bool = False) -> str:
    return processes.locate(str(call.args[name]), call.args.get("user"), creating=creating)


def _refuse_parent(path: str) -> None:
    """`rm` and `mv` refuse this too."""
    if PurePosixPath(path).name == "..":
        raise Refused(f"{path} ends in `..`: give the folder's own name.", "ValueError")


def _owner(call: Call) -> tuple[int, int]:
    return processes.identify(call.args.get("user") or processes.defaults.user)[:2]


def _target_type(link: str) -> str | None:
    return "dir" if os.path.isdir(link) else "file" if os.path.exists(link) else None


def _metadata(path: str) -> dict[str, str]:
    with contextlib.suppress(OSError):
        names = (name for name in os.listxattr(path) if name.startswith(_METADATA))
        return {name[len(_METADATA) :]: os.getxattr(path, name).decode(errors="replace") for name in names}
    return {}


def _set_metadata(path: str, pairs: list[str]) -> None:
    try:
        for name, _, value in (pair.partition("=") for pair in pairs):
            os.setxattr(path, _METADATA + name, value.encode())
    except OSError as error:
        cure = "keep it under 4 KiB, on the sandbox's own disk"
        raise Refused(f"The metadata can't be stored ({error.strerror}): {cure}.", "ValueError") from None


def describe(path: str) -> dict[str, Any]:
    facts = os.lstat(path)
    owner, group = str(facts.st_uid), str(facts.st_gid)
    with contextlib.suppress(KeyError):
        owner = pwd.getpwuid(facts.st_uid).pw_name
        group = grp.getgrgid(facts.st_gid).gr_name
    link = os.readlink(path) if stat.S_ISLNK(facts.st_mode) else None
    return {
        "name": os.path.basename(path),
        "type": "symlink" if link else "dir" if stat.S_ISDIR(facts.st_mode) else "file",
        "path": path,
        "size": facts.st_size,
        "mode": stat.S_IMODE(facts.st_mode),
        "permissions": stat.filemode(facts.st_mode),
        "owner": owner,
        "group": group,
        "modified_time": facts.st_mtime,
        "symlink_target": link,
        "symlink_target_type": _target_type(path) if link else None,
        "metadata": _metadata(path) or None,
    }


@contextlib.contextmanager
def _naming_a_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        raise Refused("The sandbox's disk is full: remove files, or raise `disk`.", "NoSpace") from None


@service("files.read")
def read(call: Call) -> None:
    path = _path(call)
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise Refused(
            f"{path} is no regular file: list a folder, or read a device in a command.", "ValueError"
        )
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(_CHUNK):
            call.send({}, chunk)


@service("files.write")
def write(call: Call) -> dict[str, Any]:
    """Takes chunks until a message with none. A transfer that is cut short leaves the old file."""
    path, owner = os.path.realpath(_path(call, creating=True)), _owner(call)
    old = os.stat(path) if os.path.exists(path) else None
    if old and not stat.S_ISREG(old.st_mode):
        raise Refused(f"{path} is no regular file: write to another path.", "ValueError")
    draft = os.path.join(os.path.dirname(path), f".zeish-{os.urandom(6).hex()}{'~' * bool(old)}")
    try:
        with _naming_a_full_disk():
            paths.make_folders(os.path.dirname(path), owner)
            with open(draft, "xb", buffering=0) as file:
                bulk.write(file.fileno(), call.pieces())
        os.chown(draft, *((old.st_uid, old.st_gid) if old and not call.args.get("user") else owner))
        os.chmod(draft, stat.S_IMODE(old.st_mode) if old else 0o644)
        _set_metadata(draft, call.args.get("metadata", []))
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
    return describe(path)


def _walk(folder: str, depth: int) -> Iterator[dict[str, Any]]:
    for name in sorted(os.listdir(folder)):
        with contextlib.suppress(FileNotFoundError):  # it went while we looked
            entry = describe(os.path.join(folder, name))
            yield entry
            if depth > 1 and entry["type"] == "dir":
                yield from _walk(entry["path"], depth - 1)


@service("files.list")
def listing(call: Call) -> dict[str, Any]:
    items = list(islice(_walk(_path(call), call.args["depth"]), _MAX_ENTRIES + 1))
    if len(items) > _MAX_ENTRIES:
        raise Refused(f"That is over {_MAX_ENTRIES} entries: lower `depth`, or run `find`.", "ValueError")
    return {"items": items}


@service("files.info")
def info(call: Call) -> dict[str, Any]:
    return describe(_path(call))


@service("files.make_dir")
def make_dir(call: Call) -> dict[str, Any]:
    missing = not os.path.isdir(path := _path(call, creating=True))
    with _naming_a_full_disk():
        paths.make_folders(path, _owner(call))
    return {"done": missing}


@service("files.remove")
def remove(call: Call) -> dict[str, Any]:
    _refuse_parent(call.args["path"])
    try:
        present = os.path.lexists(path := _path(call))
    except (FileNotFoundError, NotADirectoryError):
        return {"done": False}
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif present:
        os.unlink(path)
    return {"done": present}


@service("files.rename")
def rename(call: Call) -> dict[str, Any]:
    _refuse_parent(call.args["old_path"])
    old, new = _path(call, "old_path"), _path(call, "new_path", creating=True)
    os.lstat(old)
    with _naming_a_full_disk():
        paths.make_folders(os.path.dirname(new), _owner(call))
        try:
            os.replace(old, new)
        except OSError as error:
            if error.errno != errno.EXDEV:  # as the overlay answers for one of the image's folders
                raise
            shutil.move(old, new)
    return describe(new)
