"""Writes what the host sends into the guest's tree."""

from __future__ import annotations

import contextlib
import errno
import glob
import itertools
import os
import threading
from collections.abc import Iterable
from typing import Any

from zeish_guest import linux
from zeish_guest.sandboxd import processes
from zeish_guest.sandboxd.calls import Refused
from zeish_guest.workspace import sqlite
from zeish_guest.workspace.changes import Changes
from zeish_guest.workspace.gates import Gate
from zeish_guest.workspace.offer import Offer
from zeish_guest.workspace.placeholders import Placeholders
from zeish_guest.workspace.record import BARE, FOLDER, Record, mark
from zeish_guest.workspace.waiters import waiters

_BIND = 0x1000


class Replica:
    """Hold `lock` around every method but `fill`."""

    def __init__(self) -> None:
        os.mkdir(BARE)
        linux.call("mount", "/", BARE, None, _BIND, None)
        os.makedirs(FOLDER, exist_ok=True)
        self.lock = threading.RLock()
        self.record = Record()
        self.placeholders = Placeholders(self.record, self.lock)
        self._owner = processes.identify(processes.defaults.user)[:2]
        self._gates: dict[str, Gate] = {}
        self._behind_gates: dict[str, set[str]] = {}
        self.offer = Offer("/", {})
        self.last_found: dict[str, list[int]] = {}
        """The changes that the host last heard of."""
        if self.record.facts:
            self._resume()

    def close(self) -> None:
        """For one that has never begun. Left there, its mount would show `find /` every file twice."""
        linux.call("umount", BARE)
        os.rmdir(BARE)

    @property
    def root(self) -> str:
        return str(self.record.facts["root"])

    def _resume(self) -> None:
        """After a boot."""
        self.changes = Changes(self.record)
        for path, now in self.changes.find(reporting=False)[0].items():
            # A crash kept this file's time but not its content, which must not pass for the user's edit.
            if (known := self.record.marks.get(path)) and known[0] != now[0] and known[1:] == now[1:]:
                os.unlink(f"{BARE}{self.root}/{path}")
                self.record.set("versions", path, None)
        for path in list(self.record.gates):
            with contextlib.suppress(OSError):
                self._gates[path] = Gate(f"{self.root}/{path}", f"{path}/")

    def begin(self, root: str, born: int) -> None:
        for path in list(self.record.gates):
            self.lift(path)
        for table in ("versions", "marks", "unsent"):
            for path in list(getattr(self.record, table)):
                self.record.set(table, path, None)
        self.record.set("facts", "root", root)
        self.record.set("facts", "born", born)
        self._make_folder(BARE + root)
        self.changes = Changes(self.record)
        self.accept_changes(unsent=False)

    def accept_changes(self, *, unsent: bool) -> None:
        """Take the files as they are for old ones, so that only later writes go out."""
        for path, now in self.changes.find()[0].items():
            self.record.set("marks", path, now)
            if unsent:
                self.record.set("unsent", path, True)
            with contextlib.suppress(OSError):
                log = path + sqlite.WAL
                self.record.set("marks", log, mark(os.lstat(f"{BARE}{self.root}/{log}")))
        self.record.save()

    def apply(self, steps: list[dict[str, Any]], blobs: list[bytes], gate: str | None) -> dict[str, str]:
        """Returns the paths that failed, each with its reason. `gate` is the folder being filled, if any."""
        failed, contents = {}, iter(blobs)
        top, cut = BARE + self.root, 0
        if gate in self._gates:
            top, cut = BARE + self._gates[gate].folder, len(gate) + 1
        for step in steps:
            path, content = step["path"], next(contents) if step["op"] == "file" else b""
            try:
                self._step(step, f"{top}/{path[cut:]}", content, gate)
            except OSError as error:
                failed[path] = error.strerror or str(error)
        self.record.save()
        return failed

    def _step(self, step: dict[str, Any], full: str, content: bytes, gate: str | None) -> None:
        op, path, record = step["op"], step["path"], self.record
        if path in record.unsent:
            record.set("unsent", path, None)
        if op in ("folder", "gate"):
            self._make_folder(full)
            if gate:  # watched later, or each file that follows would have to be looked at again
                self._behind_gates.setdefault(gate, set()).add(path)
            elif op == "folder":
                self.changes.watch(path)
            elif path not in self._gates:
                self._gates[path] = Gate(f"{self.root}/{path}", f"{path}/")
                record.set("gates", path, True)
        elif op == "dismiss":
            self.changes.dismiss(path)
        elif op == "taken":
            for original, taken in self.offer.originals.get(path, {path: step["mark"]}).items():
                record.set("marks", original, taken)
            record.set("versions", path, step["version"])
        elif path.endswith(sqlite.COMPANIONS) and path.rpartition("-")[0] in self.changes.writers:
            # The host's journal is of the host's copy, and would wreck the database that is open here.
            record.set("versions", path, step.get("version"))
        elif op == "remove":
            self._clear(path, full, replacing=False)
            record.set("marks", path, None)
            record.set("versions", path, None)
        elif op == "remove folder":
            with contextlib.suppress(OSError):  # it holds files of the guest's own
                os.rmdir(full)
        else:
            try:
                status = self._create(step, full, content)
            except FileExistsError:
                self._clear(path, full, replacing=True)
                status = self._create(step, full, content)
            except FileNotFoundError:
                self._make_folder(os.path.dirname(full))
                status = self._create(step, full, content)
            record.set("marks", path, mark(status))
            record.set("versions", path, step["version"])

    def _make_folder(self, full: str) -> None:
        if not os.path.isdir(full):
            self._make_folder(os.path.dirname(full))
            os.mkdir(full)
            os.chown(full, *self._owner)

    def _create(self, step: dict[str, Any], full: str, content: bytes) -> os.stat_result:
        if step["op"] == "link":
            os.symlink(step["target"], full)
            return os.lstat(full)
        if step["op"] == "file":
            return self._write(full, step, content)
        made = self.placeholders.path("new")
        with contextlib.suppress(FileNotFoundError):
            os.unlink(made)
        status = self._write(made, step, b"")
        made = self.placeholders.adopt(made, status.st_ino, step["source"], step["path"], step["mtime"])
        try:
            os.link(made, full)
        except OSError:
            self.placeholders.drop(str(status.st_ino))
            raise
        return status

    def _write(self, full: str, step: dict[str, Any], content: bytes) -> os.stat_result:
        fd = os.open(full, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o755 if step["executable"] else 0o644)
        try:
            if step["op"] == "placeholder":
                os.ftruncate(fd, step["size"])
            while content:
                content = content[os.write(fd, content) :]
            if self._owner[0]:
                os.fchown(fd, *self._owner)
            os.utime(fd, ns=(step["mtime"], step["mtime"]))
            return os.fstat(fd)
        except OSError:
            os.unlink(full)
            raise
        finally:
            os.close(fd)

    def _clear(self, path: str, full: str, *, replacing: bool) -> None:
        """Take a file away. One with changes that the host lacks stays, under another name if it must."""
        try:
            status = os.lstat(full)
        except (FileNotFoundError, NotADirectoryError):
            return
        stem, suffix = os.path.splitext(full)
        # An open database's journals go with it, or SQLite would apply them to the file that takes its place.
        is_open = path in self.changes.writers
        ends = ["", *(end for end in sqlite.COMPANIONS if is_open and os.path.lexists(full + end))]
        log = os.lstat(full + sqlite.WAL) if sqlite.WAL in ends else None
        logged = log and log.st_size and self.changes.differs(path + sqlite.WAL, log)
        if not (logged or self.changes.differs(path, status)):
            for end in ends:
                os.unlink(full + end)
        elif replacing:
            names = (f"{stem}.guest-{number}{suffix}" for number in itertools.count(1))
            name = next(name for name in names if not os.path.lexists(name))
            for end in ends:
                os.rename(full + end, name + end)
        if suffix == ".py":
            # Python trusts its cache if the size and the whole second are the same.
            folder, name = map(glob.escape, os.path.split(stem))
            for cached in glob.glob(f"{folder}/__pycache__/{name}.*.pyc"):
                os.unlink(cached)

    def lift(self, path: str) -> None:
        # The events of the folder's own making are spent now, while they can't start a walk of it.
        self.changes.find(reporting=False)
        for folder in (path, *self._behind_gates.pop(path, ())):
            self.changes.watch(folder)
        if gate := self._gates.pop(path, None):
            if gate.folder != f"{self.root}/{path}":
                self.changes.suspect_all()
            gate.lift()
        self.record.set("gates", path, None)
        self.record.save()

    def fill(self, key: str, pieces: Iterable[memoryview]) -> None:
        """Give a placeholder its content. After a failure it is still a placeholder."""
        with self.lock:
            if key not in self.record.placeholders:
                return
            _, path, mtime = self.record.placeholders[key]
            fd = os.open(self.placeholders.path(key), os.O_WRONLY)
        with open(fd, "wb") as file:
            if os.fstat(fd).st_nlink < 2 and not waiters.wanted(key):
                self.placeholders.drop(key, errno.ENOENT)
                raise Refused("The file has been deleted.", "FileNotFoundError")
            for piece in pieces:
                file.write(piece)
            file.truncate()
            os.utime(fd, ns=(mtime, mtime))
            status = os.fstat(fd)
        with self.lock:
            if self.record.marks.get(path, [0])[-1] == status.st_ino:
                self.record.set("marks", path, mark(status))
            self.placeholders.drop(key)
            self.record.save()
