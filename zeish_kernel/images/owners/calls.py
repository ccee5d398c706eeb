"""What the tracer does at each system call that it stops.

A handler gives the call's result, or None to let it run, or a function to call with the result if it succeeds.
An OSError that it raises is the call's own. Of the permissions, those to change a file are enforced.
"""

import errno
import os
import socket
import stat
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from zeish_kernel.images.owners.identity import KEEP, Identity, Ids
from zeish_kernel.images.owners.table import Owners, owner_of, record
from zeish_kernel.images.owners.thread import AT_FDCWD, Thread, signed, status

Then = Callable[[int], None]
Outcome = int | Then | None
Arguments = list[int]
Place = tuple[int | None, int | None]
"""Which arguments are a descriptor and a path."""

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
OPEN, OPENAT, PRCTL, GETSOCKOPT, SET_KEEPCAPS = 2, 257, 157, 55, 8
STATS = (4, 5, 6, 262, 332)
_NOFOLLOW, _EACCESS = 0x100, 0x200
_MOST_GROUPS = 65536
_PATH: Place = (None, 0)
_FD: Place = (0, None)
_AT: Place = (0, 1)


class Calls:
    def __init__(self, owners: Owners, threads: dict[int, Thread]) -> None:
        self._owners = owners
        self._threads = threads
        self.handlers: dict[int, Callable[[Thread, Arguments], Outcome]] = {
            4: partial(self._stat, 1),
            5: partial(self._stat, 1),  # fstat
            6: partial(self._stat, 1),  # lstat
            262: partial(self._stat, 2),  # newfstatat
            332: self._statx,
            92: lambda thread, args: self._chown(thread, args, _PATH, 1, 0),
            93: lambda thread, args: self._chown(thread, args, _FD, 1, 0),
            94: lambda thread, args: self._chown(thread, args, _PATH, 1, _NOFOLLOW),
            260: lambda thread, args: self._chown(thread, args, _AT, 2, args[4]),
            OPEN: lambda thread, args: self._open(thread, *_place(thread, args, _PATH), args[1]),
            85: lambda thread, args: self._open(thread, *_place(thread, args, _PATH), os.O_CREAT),  # creat
            OPENAT: lambda thread, args: self._open(thread, *_place(thread, args, _AT), args[2]),
            83: partial(self._make_at, _PATH),  # mkdir
            258: partial(self._make_at, _AT),
            133: partial(self._make_at, _PATH),  # mknod
            259: partial(self._make_at, _AT),
            88: partial(self._make_at, (None, 1)),  # symlink
            266: partial(self._make_at, (1, 2)),
            49: self._bind,
            84: partial(self._move, _PATH, None),  # rmdir
            87: partial(self._move, _PATH, None),  # unlink
            263: partial(self._move, _AT, None),
            82: partial(self._move, _PATH, (None, 1)),  # rename
            264: partial(self._move, _AT, (2, 3)),
            316: partial(self._move, _AT, (2, 3)),
            86: partial(self._move, None, (None, 1)),  # link
            265: partial(self._move, None, (2, 3)),
            90: lambda thread, args: self._chmod(thread, args, _PATH, 0),
            91: lambda thread, args: self._chmod(thread, args, _FD, 0),
            268: lambda thread, args: self._chmod(thread, args, _AT, 0),
            452: lambda thread, args: self._chmod(thread, args, _AT, args[3]),
            21: lambda thread, args: self._access(thread, args, _PATH, args[1], 0),
            269: lambda thread, args: self._access(thread, args, _AT, args[2], 0),
            439: lambda thread, args: self._access(thread, args, _AT, args[2], args[3]),
            102: lambda thread, _: thread.identity.user.real,
            107: lambda thread, _: thread.identity.user.effective,
            104: lambda thread, _: thread.identity.group.real,
            108: lambda thread, _: thread.identity.group.effective,
            118: partial(_get_three, "user"),
            120: partial(_get_three, "group"),
            105: partial(_set_ids, "user", Ids.set_one, 1),
            106: partial(_set_ids, "group", Ids.set_one, 1),
            113: partial(_set_ids, "user", Ids.set_two, 2),
            114: partial(_set_ids, "group", Ids.set_two, 2),
            117: partial(_set_ids, "user", Ids.set_three, 3),
            119: partial(_set_ids, "group", Ids.set_three, 3),
            122: partial(_set_for_files, "user"),
            123: partial(_set_for_files, "group"),
            115: _get_groups,
            116: _set_groups,
            PRCTL: _keep_capabilities,
            GETSOCKOPT: self._peer,
        }

    def after_exec(self, thread: Thread) -> None:
        program = os.stat(f"/proc/{thread.id}/exe")
        uid, gid = self._owner(program)
        thread.identity = thread.identity.after_exec(
            uid if program.st_mode & stat.S_ISUID else None, gid if program.st_mode & stat.S_ISGID else None
        )

    def _owner(self, file: os.stat_result) -> tuple[int, int]:
        return owner_of(self._owners, file)

    def _stat(self, index: int, thread: Thread, args: Arguments) -> Then:
        def then(_: int) -> None:
            if owner := self._owners.get(struct.unpack("QQ", thread.read(args[index], 16))):
                thread.write(args[index] + 28, struct.pack("II", *owner))

        return then

    def _statx(self, thread: Thread, args: Arguments) -> Then:
        def then(_: int) -> None:
            inode, major, minor = struct.unpack("32xQ96xII", thread.read(args[4], 144))
            if owner := self._owners.get((os.makedev(major, minor), inode)):
                thread.write(args[4] + 20, struct.pack("II", *owner))

        return then

    def _chown(self, thread: Thread, args: Arguments, place: Place, first: int, flags: int) -> Outcome:
        file = thread.find(*_place(thread, args, place), follow=not flags & _NOFOLLOW)
        asked, old, identity = args[first : first + 2], self._owner(file), thread.identity
        uid, gid = (was if id & KEEP == KEEP else id & KEEP for id, was in zip(asked, old, strict=True))
        is_own_business = identity.user.for_files == uid == old[0] and (gid == old[1] or identity.is_in(gid))
        if identity.user.for_files and not is_own_business:
            return -errno.EPERM
        # The real call changes no owner, but clears set-id bits and meets a read-only mount.
        thread.replace_arguments(first, -1, -1)
        return lambda _: record(self._owners, file, uid, gid)

    def _open(self, thread: Thread, folder: int, path: bytes, flags: int) -> Outcome:
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            owner = self._new_owner(thread, thread.look(folder, path))
        elif file := thread.look(folder, path):
            if flags & WRITING and not flags & os.O_EXCL:
                self._require(thread, os.W_OK, file)
            return None
        elif not flags & os.O_CREAT:
            return None
        elif thread.look(folder, path, follow=False):  # a link to nothing, or to a descriptor
            owner = self._new_owner(thread, None)
        else:
            owner = self._new_owner(thread, thread.look(folder, _parent(path)))
        return lambda fd: record(self._owners, thread.find(fd), *owner)

    def _make_at(self, place: Place, thread: Thread, args: Arguments) -> Outcome:
        return self._make(thread, *_place(thread, args, place))

    def _bind(self, thread: Thread, args: Arguments) -> Outcome:
        address = thread.read(args[1], min(args[2] & KEEP, 110))
        path = address[2:].partition(b"\0")[0]
        is_file = path and int.from_bytes(address[:2], "little") == socket.AF_UNIX
        return self._make(thread, AT_FDCWD, path) if is_file else None

    def _make(self, thread: Thread, folder: int, path: bytes) -> Outcome:
        if thread.look(folder, path, follow=False):
            return None
        owner = self._new_owner(thread, thread.look(folder, _parent(path)))
        return lambda _: record(self._owners, thread.find(folder, path, follow=False), *owner)

    def _new_owner(self, thread: Thread, parent: os.stat_result | None) -> tuple[int, int]:
        """Root's new files are recorded too, since they may get the inode of another's that was deleted."""
        uid, gid = thread.identity.user.for_files, thread.identity.group.for_files
        if parent is None:
            return uid, gid
        self._require(thread, os.W_OK, parent)
        return uid, self._owner(parent)[1] if parent.st_mode & stat.S_ISGID else gid

    def _move(self, source: Place | None, target: Place | None, thread: Thread, args: Arguments) -> Outcome:
        """A call that takes a name away, gives one, or both."""
        uid = thread.identity.user.for_files
        for place in filter(None, (source, target) if uid else ()):
            folder, path = _place(thread, args, place)
            file, parent = thread.look(folder, path, follow=False), thread.look(folder, _parent(path))
            if parent is None or (file is None and place is source):
                return None
            self._require(thread, os.W_OK, parent)
            if (
                file
                and parent.st_mode & stat.S_ISVTX
                and uid not in (self._owner(file)[0], self._owner(parent)[0])
            ):
                return -errno.EPERM
        return None

    def _chmod(self, thread: Thread, args: Arguments, place: Place, flags: int) -> Outcome:
        uid = thread.identity.user.for_files
        file = uid and thread.look(*_place(thread, args, place), follow=not flags & _NOFOLLOW)
        return -errno.EPERM if file and self._owner(file)[0] != uid else None

    def _access(self, thread: Thread, args: Arguments, place: Place, wanted: int, flags: int) -> Outcome:
        identity = thread.identity if flags & _EACCESS else thread.identity.as_real()
        if identity.user.for_files and (
            file := thread.look(*_place(thread, args, place), follow=not flags & _NOFOLLOW)
        ):
            self._require(thread, wanted & 7, file, identity)
        return None

    def _require(
        self, thread: Thread, wanted: int, file: os.stat_result, who: Identity | None = None
    ) -> None:
        is_stored = stat.S_ISREG(file.st_mode) or stat.S_ISDIR(file.st_mode)
        if is_stored and not (who or thread.identity).may(wanted, file.st_mode, *self._owner(file)):
            raise OSError(errno.EACCES, "")

    def _peer(self, thread: Thread, args: Arguments) -> Outcome:
        """PostgreSQL, for one, admits a local client by its SO_PEERCRED."""

        def then(_: int) -> None:
            pid = str(int.from_bytes(thread.read(args[3], 4), "little"))
            for peer in self._threads.values():
                with suppress(OSError):
                    if status(peer.id)["NSpid"][-1] == pid:
                        ids = peer.identity.user.effective, peer.identity.group.effective
                        thread.write(args[3] + 4, struct.pack("II", *ids))

        return then if (signed(args[1]), signed(args[2])) == (socket.SOL_SOCKET, socket.SO_PEERCRED) else None


def _place(thread: Thread, args: Arguments, place: Place) -> tuple[int, bytes]:
    folder, path = place
    return AT_FDCWD if folder is None else signed(args[folder]), b"" if path is None else thread.text(
        args[path]
    )


def _parent(path: bytes) -> bytes:
    return os.path.dirname(path.rstrip(b"/"))


def _get_three(kind: str, thread: Thread, args: Arguments) -> int:
    for address, id in zip(args, getattr(thread.identity, kind)[:3], strict=False):
        thread.write(address, struct.pack("I", id))
    return 0


def _set_ids(kind: str, change: Callable[..., Ids], count: int, thread: Thread, args: Arguments) -> int:
    old = thread.identity
    new = change(getattr(old, kind), old.may_change, *(id & KEEP for id in args[:count]))
    thread.identity = old._replace(user=new) if kind == "user" else old._replace(group=new)
    return 0


def _set_for_files(kind: str, thread: Thread, args: Arguments) -> int:
    old, id = thread.identity, args[0] & KEEP
    ids: Ids = getattr(old, kind)
    if id != KEEP and (old.may_change or id in ids):
        new = ids._replace(for_files=id)
        thread.identity = old._replace(user=new) if kind == "user" else old._replace(group=new)
    return ids.for_files


def _get_groups(thread: Thread, args: Arguments) -> int:
    groups, room = thread.identity.groups, signed(args[0])
    if room and room < len(groups):
        return -errno.EINVAL
    if room:
        thread.write(args[1], struct.pack(f"{len(groups)}I", *groups))
    return len(groups)


def _set_groups(thread: Thread, args: Arguments) -> int:
    count = args[0] & KEEP
    if not thread.identity.may_change:
        return -errno.EPERM
    if count > _MOST_GROUPS:
        return -errno.EINVAL
    thread.identity = thread.identity._replace(
        groups=struct.unpack(f"{count}I", thread.read(args[1], 4 * count))
    )
    return 0


def _keep_capabilities(thread: Thread, args: Arguments) -> None:
    if signed(args[0]) == SET_KEEPCAPS and thread.identity.may_change:
        thread.identity = thread.identity._replace(keeps_capabilities=bool(args[1]))
