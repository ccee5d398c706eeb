"""The workspace's calls. A path in them is from the root, unless it begins with a slash."""

from __future__ import annotations

import errno
import glob
import os
import stat
import time
from collections.abc import Iterator
from typing import Any

from zeish_guest import paths
from zeish_guest.sandboxd.calls import Call
from zeish_guest.workspace import content, sqlite
from zeish_guest.workspace.content import BLOCK, Patch
from zeish_guest.workspace.outside import Outside
from zeish_guest.workspace.record import INODE
from zeish_guest.workspace.replica import Replica, Step
from zeish_guest.workspace.tree import CACHES, is_environment

Answer = dict[str, Any]
_POLL_SECONDS = 0.6
_RETRIES = 16
"""After so many polls the host is asked again: a file may have become free with no event, as when a lock ends."""
_MANY, _MUCH = 500, 64 << 20


class Calls:
    """`do_NAME` serves `tree.NAME`."""

    def __init__(self, replica: Replica, home: str) -> None:
        """Without a `home`, nothing is said of writes outside the tree."""
        self.replica, self._home = replica, home
        self._has_begun = False
        self._outside: Outside | None = None

    def has_nothing_to_send(self) -> bool:
        """It never waits."""
        if not self._has_begun or not self.replica.lock.acquire(blocking=False):
            return False
        try:
            return self.replica.changes.none() and not (self._outside and self._outside.has_news())
        finally:
            self.replica.lock.release()

    def do_ping(self, call: Call) -> Answer:
        return {}

    def do_begin(self, call: Call) -> Answer:
        """The base. A machine that has a root keeps it, unless it is to `move`. It then takes the `facts`."""
        replica, record, args = self.replica, self.replica.record, call.args
        with replica.lock:
            if not record.facts or (args["move"] and replica.root != args["root"]):
                replica.begin(args["root"], args["now"])
            if self._outside:
                self._outside.close()
            self._outside, self._has_begun = Outside(replica.root, self._home) if self._home else None, True
            base = {path: row[0] for path, row in record.base.items()}
            answer = {**record.facts, "base": base, "gates": list(replica.gates), "booted": replica.booted}
            replica.agree({"versions": {}, "facts": args["facts"]})
            return answer

    def do_changes(self, call: Call) -> Answer:
        """`lazy` has the source of each that is a placeholder, and `moved` the gates that must be filled first."""
        replica, changes = self.replica, self.replica.changes
        with replica.lock:
            changes.look()
            rows, skipped, changes.skipped = changes.listing(), changes.skipped, {}
            found = (
                (p, replica.record.placeholders.get(str(s[INODE]))) for p, s in changes.listed.items() if s
            )
            answer = {
                "changes": rows,
                "lazy": [[path, *row] for path, row in found if row],
                "moved": [p for p, gate in replica.gates.items() if gate.folder != f"{replica.root}/{p}"],
                "skipped": skipped,
                "outside": self._outside.written() if self._outside else [],
            }
        if len(rows) > _MANY or sum(row[2] for row in rows) > _MUCH:
            os.sync()  # a transfer that is cut short goes on from the disk
        return answer

    def do_watch(self, call: Call) -> Answer:
        """Answers once `tree.changes` is worth a call."""
        replica, polls = self.replica, 0
        while not call.ended and polls < _RETRIES:
            time.sleep(_POLL_SECONDS)
            if call.ended:  # this may be a copy by now, which has unmounted the tree
                break
            replica.record.flush()
            with replica.lock:
                if not replica.changes.none():
                    replica.changes.look()
                    polls += _RETRIES if replica.changes.has_news else bool(replica.changes.dirty)
        return {}

    def do_read(self, call: Call) -> None:
        """Send `files`, each with the host's sums. A piece has an offset, and a file's last says how it went."""
        rows: list[list[Any]] = []
        blobs, held = list[bytes](), 0
        for path, theirs in call.args["files"]:
            try:
                for offset, piece in self.replica.changes.read(path, theirs, self.replica.scratch):
                    if held >= BLOCK:
                        call.send({"pieces": rows}, *blobs)
                        rows, blobs, held = [], [], 0
                    rows.append([offset, "more"])
                    blobs.append(piece)
                    held += len(piece) + 100
                rows[-1][1] = "end"
            except OSError as error:
                rows.append(
                    [0, "busy" if error.errno in (errno.EBUSY, errno.ENOENT, errno.ENOTDIR) else "failed"]
                )
                blobs.append(b"")
        call.send({"pieces": rows}, *blobs)

    def do_agree(self, call: Call) -> Answer:
        with self.replica.lock:
            self.replica.agree(call.args)
            self.replica.booted &= not call.args.get("recovered")
            self.replica.changes.look()
        return {}

    def do_apply(self, call: Call) -> Answer:
        """Each `file` among the `steps` has a blob. `lift` ends a gate."""
        blobs = iter(call.blobs)

        def patched(step: Step) -> tuple[Step, Patch]:
            patch = Patch(spool)
            if step["op"] == "file":
                patch.add(0, next(blobs))
            return step, patch

        with content.spool(self.replica.scratch) as spool, self.replica.lock:
            failed = self.replica.apply(list(map(patched, call.args["steps"])), call.args["gate"])
            if call.args["lift"]:
                self.replica.lift(call.args["gate"])
        return {"failed": failed}

    def do_move(self, call: Call) -> Answer:
        with self.replica.lock:
            return {"moved": self.replica.move_folders(call.args["moves"])}

    def do_patch(self, call: Call) -> Answer:
        """Takes a `file` step. If its content is to go into the file that is there, gives the sums, and takes that."""
        replica, step = self.replica, call.args
        with replica.lock:
            if not replica.keeps_file(step["path"], step["same"]):
                return {}
        with open(f"{replica.bare}{replica.root}/{step['path']}", "rb") as file:
            call.send({"sums": content.sums(file, os.fstat(file.fileno()).st_size)})
        with content.spool(replica.scratch) as spool:
            patch, more = Patch(spool), True
            while more:
                data, (piece,) = call.receive()
                patch.add(data["offset"], piece)
                more = bool(piece)
            with replica.lock:
                return {"failed": replica.apply([({**step, "patch": True}, patch)])}

    def do_wants(self, call: Call) -> None:
        self.replica.waiters.report(call)

    def do_pending(self, call: Call) -> Answer:
        with self.replica.lock:
            return {
                "placeholders": [[key, *row[:2]] for key, row in self.replica.record.placeholders.items()]
            }

    def do_fill(self, call: Call) -> Answer:
        """A placeholder's content follows, a blob a message, until a message with none."""
        self.replica.placeholders.fill(call.args["key"], call.pieces(), self.replica.changes)
        return {}

    def do_deny(self, call: Call) -> Answer:
        self.replica.waiters.release(call.args["key"], errno.EIO)
        return {}

    def do_find(self, call: Call) -> Answer:
        """The plain files at a `path`, or the changed ones that match `globs`: each one's path, name and size.

        A name is the path from the working folder, or else from the folder that holds the match.
        """
        replica, globs, cwd = self.replica, call.args.get("globs"), call.args["cwd"]
        # Nothing behind a gate has changed, so ** need not wait for it.
        found = [
            n for one in globs or () for n in glob.glob(one, root_dir=replica.bare + cwd, recursive=True)
        ]
        with replica.lock:
            replica.changes.look()
            changed = set(replica.changes.dirty)
        files = {}
        for top in (
            paths.resolve(name, cwd, creating=True) for name in (found if globs else [call.args["path"]])
        ):
            bare = replica.bare if globs and top.startswith(f"{replica.root}/") else ""
            for full, size in _files_at(bare + top):
                full = full.removeprefix(bare)
                path = full.removeprefix(f"{replica.root}/")
                if not bare or path in changed:
                    start = cwd if globs and full.startswith(f"{cwd}/") else os.path.dirname(top)
                    files[path] = [path, os.path.relpath(full, start), size]
        return {"files": list(files.values())}


def _files_at(path: str) -> Iterator[tuple[str, int]]:
    """Each with the most that it may send."""
    name, status = os.path.basename(path), os.lstat(path) if os.path.lexists(path) else None
    if status and stat.S_ISREG(status.st_mode) and not sqlite.database_of(path):
        yield path, status.st_size + sum(map(os.path.getsize, sqlite.journals_of(path)))
    elif status and stat.S_ISDIR(status.st_mode) and name not in CACHES and not is_environment(path):
        for inner in os.listdir(path):
            yield from _files_at(f"{path}/{inner}")
