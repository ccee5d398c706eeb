"""Writes what the host sends into the guest's tree. It replaces nothing that has changed here."""

from __future__ import annotations

import contextlib
import errno
import glob
import os
import shutil
import stat
import tempfile
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from zeish_guest.workspace import content, sqlite
from zeish_guest.workspace.changes import UNKNOWN, Changes
from zeish_guest.workspace.content import Patch
from zeish_guest.workspace.gates import Gate
from zeish_guest.workspace.placeholders import Placeholders
from zeish_guest.workspace.record import INODE, MODE, MTIME, SIZE, WORD, Record, Stamp
from zeish_guest.workspace.tree import CACHES, join, parent, renamed
from zeish_guest.workspace.waiters import Waiters

Step = dict[str, Any]


class Replica:
    """Hold `lock` around every method."""

    changes: Changes

    def __init__(self, bare: str, scratch: str, owner: tuple[int, int], *, is_volume: bool = False) -> None:
        """`bare` is put before each path, and `scratch` is for its own files. A volume lists all, with its owner."""
        self.bare, self.scratch, self._owner, self._is_volume = bare, scratch, owner, is_volume
        os.makedirs(self.scratch, exist_ok=True)
        self.lock = threading.RLock()
        self.record = Record(scratch)
        self.waiters = Waiters()
        self.placeholders = Placeholders(self.record, self.scratch, self.lock, self.waiters)
        self.gates: dict[str, Gate] = {}
        self.booted = False
        """Its disk may have lost the last that was written to it."""

    @property
    def root(self) -> str:
        return str(self.record.facts["root"])

    def open_tree(self) -> None:
        self._make_folder(self.bare + self.root)
        self.changes = Changes(
            self.record, self.bare + self.root, self.placeholders.stand_in, self._is_volume
        )
        self.changes.look()
        for path in self.record.base:
            self.changes.judge(path)

    def begin(self, root: str, born: int) -> None:
        """What lies there already is the image's, and stays in the machine."""
        if self.record.facts:
            for path in list(self.gates):
                self.lift(path)
            self.changes.close()
        for table in ("base", "facts", "arrived"):
            for key in list(getattr(self.record, table)):
                self.record.set(table, key, None)
        self.record.set("facts", "root", root)
        self.record.set("facts", "born", born)
        self.open_tree()
        for path, stamp in self.changes.tree.entries.items():
            self.changes.agree(path, "", stamp)
        self.record.save()

    def agree(self, args: dict[str, Any]) -> None:
        """Give paths their `versions`: as they were `listed`, as they are in the base, or to go out `again`."""
        changes = self.changes
        for path, version in args["versions"].items():
            stamp = changes.agreed(path)
            if args["as"] == "again":
                stamp = UNKNOWN
            elif args["as"] == "listed":
                stamp = changes.listed.pop(path, stamp)
                if "." in version and stamp and str(stamp[INODE]) in self.record.placeholders:
                    self.record.set("placeholders", str(stamp[INODE]), [path, version, stamp[SIZE]])
            changes.agree(path, version, stamp)
        for name, value in args["facts"].items():
            self.record.set("facts", name, value)
        self.record.save()

    def apply(self, steps: Iterable[tuple[Step, Patch]], gate: str | None = None) -> dict[str, str]:
        """Returns the paths that failed, each with its reason, or none if it is in use. `gate` is being filled."""
        failed, top, cut = {}, self.bare + self.root, 0
        if gate in self.gates:
            top, cut = self.bare + self.gates[gate].folder, len(gate) + 1
        for step, patch in steps:
            path = step["path"]
            try:
                self.changes.agree(path, step["version"], self._step(step, f"{top}/{path[cut:]}", patch))
                self._note_arrival(path, *filter(None, [step.get("from")]))
            except OSError as error:
                failed[path] = "" if error.errno in (errno.EBUSY, errno.ENOTEMPTY) else str(error.strerror)
        self.changes.look(for_writers=False)
        self.record.save()
        return failed

    def _note_arrival(self, *paths: str) -> None:
        for path in paths:
            stamp = self.changes.agreed(path)
            self.record.set("arrived", path, f"{stamp[SIZE]}.{stamp[MTIME]}" if stamp else "-")

    def move_folders(self, moves: dict[str, str]) -> list[str]:
        """With their base, and whatever has changed in them. Returns the old paths of those that it could."""
        top, record, done = self.bare + self.root, self.record, dict[str, str]()
        for old, new in moves.items():
            source, full = f"{top}/{renamed(old, done)}", f"{top}/{new}"
            with contextlib.suppress(OSError):
                if stat.S_ISDIR(os.lstat(source).st_mode) and not os.path.lexists(full):
                    self._make_folder(parent(full))
                    os.rename(source, full)
                    done[old] = new
        rows = [(old, new, row) for old, row in record.base.items() if (new := renamed(old, done)) != old]
        for old, new, row in rows:
            self.changes.agree(old, "", None)
            self.changes.agree(new, *row)
            self._note_arrival(old, new)
        for key, (old, *rest) in list(record.placeholders.items()):
            if (new := renamed(old, done)) != old:
                record.set("placeholders", key, [new, *rest])
        for old in [old for old in self.gates if renamed(old, done) != old]:
            gate = self.gates[new := renamed(old, done)] = self.gates.pop(old)
            gate.rename(f"{new}/")
            record.set("gates", old, None)
            record.set("gates", new, True)
        record.save()
        return list(done)

    def _step(self, step: Step, full: str, patch: Patch) -> Stamp | None:
        op, path, changes = step["op"], step["path"], self.changes
        now = changes.stamp(path, full)
        if op == "append":
            return self._insert(step, full, now) if self._is_volume else self._append(step, full)
        if op in ("folder", "gate") and now and stat.S_ISDIR(now[MODE]):
            self._set_rights(full, step)
            return changes.stamp(path, full)
        if now != changes.agreed(path):
            changes.tree.suspect(path)
            raise sqlite.busy()
        is_database = bool(now and stat.S_ISREG(now[MODE]) and sqlite.is_database(full))
        if op == "file" and now and self.keeps_file(path, step["same"]):
            self._overwrite(step, full, patch, is_database)
        elif op == "file" and step.get("patch"):
            raise sqlite.busy()
        else:
            self._replace(step, full, patch, now)
        if now and path.endswith(
            ".py"
        ):  # Python trusts its cache if the size and the whole second are the same
            folder, name = map(glob.escape, os.path.split(full[:-3]))
            for cached in glob.glob(f"{folder}/__pycache__/{name}.*.pyc"):
                os.unlink(cached)
        return changes.stamp(path, full)

    def keeps_file(self, path: str, same: bool) -> bool:
        """Whether new content goes into the file that is there: it did on the host, or a program writes to this."""
        stamp = self.changes.agreed(path)
        has_content = (
            stamp and stat.S_ISREG(stamp[MODE]) and str(stamp[INODE]) not in self.record.placeholders
        )
        return bool(has_content and (same or path in self.changes.writers))

    def _overwrite(self, step: Step, full: str, patch: Patch, is_database: bool) -> None:
        is_open = step["path"] in self.changes.writers
        if is_database and (is_open or sqlite.journals_of(full)):
            with tempfile.TemporaryDirectory(dir=self.scratch) as folder, open(f"{folder}/db", "w+b") as new:
                if step.get("patch"):
                    shutil.copyfile(full, new.name)
                patch.write_to(new.fileno())
                sqlite.overwrite(full, new.name)
        elif is_open and content.is_locked(full):
            raise sqlite.busy()
        else:
            with open(full, "r+b") as file:
                patch.write_to(file.fileno())
        self._set_rights(full, step)
        os.utime(full, ns=(step["mtime"], step["mtime"]))

    def _append(self, step: Step, full: str) -> Stamp:
        """Both sides have added to a log that is open here. The host's lines go after this machine's."""
        if step["path"] not in self.changes.writers:
            raise sqlite.busy()
        with open(full, "a+b") as file:
            file.seek(0)
            if content.sums(file, step["size"]) != step["sums"]:
                raise sqlite.busy()
            file.write(step["text"].encode(errors="surrogateescape"))
        return self._appended(step["path"])

    def _appended(self, path: str) -> Stamp:
        return [*(self.changes.agreed(path) or UNKNOWN)[:WORD], "appended"]

    def _insert(self, step: Step, full: str, now: Stamp | None) -> Stamp:
        """A volume's new lines go before this machine's, so that its file only grows, and all others can follow.

        Their room is made by an append, so no line that a program adds meanwhile is written over.
        """
        path, size, text = step["path"], step["size"], step["text"].encode(errors="surrogateescape")
        if not (now and stat.S_ISREG(now[MODE]) and now[SIZE] >= size and self.keeps_file(path, True)):
            raise sqlite.busy()
        is_clean = now == self.changes.agreed(path)
        with open(full, "r+b") as file, open(full, "ab", buffering=0) as end:
            if content.sums(file, size) != step["sums"]:
                raise sqlite.busy()
            if (written := end.write(text)) < len(text):
                end.truncate(end.tell() - written)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if own := file.read(end.tell() - len(text) - size):
                file.seek(size)
                file.write(text + own)
        if is_clean:
            self._set_rights(full, step)
            os.utime(full, ns=(step["mtime"], step["mtime"]))
        now = self.changes.stamp(path, full)
        return now if is_clean and now and now[SIZE] == size + len(text) else self._appended(path)

    def _replace(self, step: Step, full: str, patch: Patch, now: Stamp | None) -> None:
        op, path = step["op"], step["path"]
        if now and stat.S_ISDIR(now[MODE]):
            self.lift(path)
            for cache in () if self._is_volume else CACHES:
                shutil.rmtree(f"{full}/{cache}", ignore_errors=True)
            os.rmdir(full)
        elif now:
            for journal in sqlite.journals_of(full) if stat.S_ISREG(now[MODE]) else ():
                os.unlink(journal)
            if op in ("remove", "folder", "gate"):
                os.unlink(full)
        if op in ("folder", "gate"):
            os.mkdir(full)
            self._finish(full, step)
            if op == "gate":
                self.gates[path] = Gate(f"{self.root}/{path}", f"{path}/", self.waiters)
                self.record.set("gates", path, True)
        elif op == "move":
            source = join(self.bare + self.root, step["from"])
            if self.changes.stamp(step["from"]) != self.changes.agreed(step["from"]):
                raise sqlite.busy()
            for end in ("", *(journal[len(source) :] for journal in sqlite.journals_of(source))):
                os.rename(source + end, full + end)
            self._set_rights(full, step)
            self.changes.agree(step["from"], "", None)
            if row := self.record.placeholders.get(key := str(os.lstat(full).st_ino)):
                self.record.set("placeholders", key, [path, step["version"], row[2]])
        elif op != "remove":
            with self._made(full, replacing=bool(now)) as made:
                self._create(step, made, patch)

    @contextlib.contextmanager
    def _made(self, full: str, *, replacing: bool) -> Iterator[str]:
        """A name for a new entry. One that replaces another does so in one step."""
        made = f"{parent(full)}/.zeish-new" if replacing else full
        try:
            yield made
            if replacing:
                os.rename(made, full)
        except OSError as error:
            if error.errno == errno.EEXIST and not replacing:
                raise sqlite.busy() from None
            with contextlib.suppress(OSError):
                os.unlink(made)
            raise

    def _create(self, step: Step, full: str, patch: Patch) -> None:
        if step["op"] == "link":
            os.symlink(step["target"], full)
            return os.lchown(full, *step["owner"]) if "owner" in step else None
        is_placeholder = step["op"] == "placeholder"
        with self.placeholders.made(full, step) if is_placeholder else contextlib.nullcontext(full) as made:
            fd = os.open(made, os.O_WRONLY | os.O_CREAT | os.O_EXCL, step["mode"])
            try:
                patch.size = step["size"] if is_placeholder else patch.size
                patch.write_to(fd)
                self._finish(fd, step)
                os.utime(fd, ns=(step["mtime"], step["mtime"]))
            finally:
                os.close(fd)

    def _finish(self, file: str | int, step: Step) -> None:
        if isinstance(file, str) or step["mode"] & 0o022:
            os.chmod(file, step["mode"])
        if any(owner := step.get("owner", self._owner)):
            os.chown(file, *owner)

    @staticmethod
    def _set_rights(full: str, step: Step) -> None:
        os.chmod(full, step["mode"])
        if "owner" in step:
            os.chown(full, *step["owner"])

    def _make_folder(self, full: str) -> None:
        if not os.path.isdir(full):
            self._make_folder(os.path.dirname(full))
            os.mkdir(full)
            self._finish(full, {"mode": 0o755})

    def lift(self, path: str) -> None:
        if gate := self.gates.pop(path, None):
            gate.lift()
            self.record.set("gates", path, None)
            self.record.save()
