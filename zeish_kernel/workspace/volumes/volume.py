"""One volume on the disk.

Its tree is a table, and a file's content has a name of ours. So no name, link, mode or owner that a guest or a client
chose ever reaches the host's filesystem. Content never changes once it has its name, and a change is one transaction.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import io
import os
import shutil
import sqlite3
import stat
import time
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, TypeVar

from zeish_guest.workspace.content import SMALL
from zeish_guest.workspace.tree import parent
from zeish_kernel.base import locks
from zeish_kernel.base.files import fsync
from zeish_kernel.base.tasks import to_the_end
from zeish_kernel.errors import HostError
from zeish_kernel.workspace.entries import LEAST_CHARGE, Entry, without_content

T = TypeVar("T")
MOST_ENTRIES = 100_000
"""Of a volume, and of all that one machine mounts, since the host has those in memory."""
USER = 1000, 1000
"""The account `user` of E2B's images, and of ours."""
ROOT = without_content(stat.S_IFDIR | 0o777, "", USER)
_FORMAT = 1
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; BEGIN; PRAGMA user_version = {_FORMAT};
CREATE TABLE entries (path BLOB PRIMARY KEY, depth, content, mode, size, mtime, target, version, uid, gid);
CREATE INDEX entries_by_content ON entries (content);
CREATE INDEX entries_by_depth ON entries (depth, path);
CREATE TABLE small (content TEXT PRIMARY KEY, data);
CREATE TABLE totals (bytes, entries);
INSERT INTO totals VALUES ({16 * LEAST_CHARGE}, 0);
COMMIT;
"""
_ENTRY = "SELECT path, mode, size, mtime, target, version, uid, gid FROM entries"
_DATABASE, _LARGE, _MARK = "tree.db", "large", "mark"
_UNFINISHED = b"!"
_DEEPEST, _LONGEST = 100, 2000
_WAIT_SECONDS = 600


class VolumeGone(HostError):
    pass


class Use:
    """What some volumes take between them."""

    def __init__(self) -> None:
        self.by_volume: dict[str, int] = {}
        self._arriving = 0

    @property
    def total(self) -> int:
        return sum(list(self.by_volume.values()))

    @contextlib.contextmanager
    def arrival(self, most: float) -> Iterator[Callable[[int], None]]:
        """Counts a transfer's bytes as they come. It raises once all transfers and the `total` pass `most`."""
        own = 0

        def count(size: int) -> None:
            nonlocal own
            own, self._arriving = own + size, self._arriving + size
            if size and self.total + self._arriving > most:
                raise failure(errno.EDQUOT)

        try:
            yield count
        finally:
            self._arriving -= own


def objection(path: str) -> str | None:
    """Why no volume has this path, which is to be relative."""
    try:
        raw = _raw(path)
    except UnicodeEncodeError:
        return "a name that can't be used"
    parts = raw.split(b"/")
    if len(raw) > _LONGEST or len(parts) > _DEEPEST or max(map(len, parts)) > 255:
        return f"a path may have {_LONGEST:,} bytes and {_DEEPEST} names, and a name 255 bytes"
    if b"\0" in raw or _text(raw) != path or {b"", b".", b"..", b".zeish-new"}.intersection(parts):
        return "a name that can't be used"
    return None


def charge(entry: Entry | None) -> int:
    return max(entry.size, LEAST_CHARGE) if entry else 0


def count_of(entry: Entry | None, path: str) -> int:
    """Toward `MOST_ENTRIES`. Python may spend four bytes on each character of a text that isn't ASCII."""
    names = path + entry.target if entry else ""
    return bool(entry) + len(names) // (256 if names.isascii() else 128)


def content_of(entry: Entry) -> str:
    return entry.version.split(".")[2].partition("-")[0] if entry.is_file else ""


def versioned(entry: Entry, content: str = "", same_as: Entry | None = None) -> Entry:
    """A file's version has the four parts of a workspace's. Its last stays while it is the same file."""
    if not entry.is_file:
        return entry._replace(version=without_content(entry.mode, entry.target, entry.owner).version)
    rights = zlib.crc32(repr((entry.mode, entry.owner)).encode())
    identity = same_as.version.rpartition(".")[2] if same_as and same_as.is_file else content
    return entry._replace(version=f"{entry.size:x}.{entry.mtime:x}.{content}-{rights:x}.{identity}")


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _text(raw: bytes) -> str:
    return raw.decode(errors="surrogateescape")


def _entry(row: tuple[bytes, int, int, int, str, str, int, int]) -> Entry:
    path, mode, size, mtime, target, version, uid, gid = row
    return Entry(mode, size, mtime, target, version, source=_text(path), stamp=version, owner=(uid, gid))


def make(folder: Path) -> None:
    (folder / _LARGE).mkdir(0o700, parents=True)
    (folder / _MARK).touch()
    with contextlib.closing(sqlite3.connect(folder / _DATABASE)) as db:
        db.executescript(_SCHEMA)
    fsync(folder)


class Volume:
    """It holds no descriptor between calls. But for `reading` and `is_stale`, call its methods through `run`."""

    _db: sqlite3.Connection

    def __init__(self, folder: Path, use: Use) -> None:
        self.folder, self._use = folder, use
        self.id, _, self.name = folder.name.partition(".")
        self.view: dict[str, Entry] = {}
        """The whole tree, for as long as it has listeners."""
        self.listeners: list[Callable[[set[str]], None]] = []
        """Each hears of the paths that change."""
        self.company: list[Collection[Volume]] = []
        """For each of its mounts, all the volumes of that machine."""
        self.count = 0
        """Of its entries, as of the last `run`."""
        self._seen: bytes | None = None
        """The mark of the last change that the view has."""
        self._turn = asyncio.Lock()
        self._changed: dict[str, Entry | None] = {}
        self._spare: set[str] = set()
        """Content that no entry may need any more."""

    def _gone(self) -> VolumeGone:
        return VolumeGone(f"Volume {self.name} has been destroyed", "create it again, and a sandbox with it")

    @contextlib.contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        address = f"{(self.folder / _DATABASE).as_uri()}?mode=rw"
        try:
            with contextlib.closing(sqlite3.connect(address, _WAIT_SECONDS, uri=True)) as db:
                if db.execute("PRAGMA user_version").fetchone()[0] > _FORMAT:
                    raise HostError(f"A newer zeish-kernel wrote volume {self.name}", "upgrade this one")
                yield db
        except sqlite3.Error as error:
            if not self.folder.exists():
                raise self._gone() from None
            raise HostError(
                f"Volume {self.name} can't be used ({error})", "check the disk that holds ZEISH_HOME"
            ) from None

    async def alone(self, work: Callable[[], T]) -> T:
        """In a thread, while no other work or process has the volume. Those who wait take no thread."""

        def locked() -> T:
            with contextlib.ExitStack() as stack:
                try:
                    stack.enter_context(locks.locked(self.folder / _MARK))
                    os.stat(self.folder)
                except FileNotFoundError:
                    raise self._gone() from None
                return work()

        async with self._turn:
            return await to_the_end(asyncio.to_thread(locked))

    async def run(self, work: Callable[[], T]) -> T:
        def connected() -> T:
            with self._connected() as self._db:
                self._catch_up()
                return work()

        return await self.alone(connected)

    def is_stale(self) -> bool:
        """Whether another process may have changed it. Any thread may ask."""
        try:
            return (self.folder / _MARK).read_bytes() != self._seen
        except FileNotFoundError:
            return True

    def _catch_up(self) -> None:
        if (mark := (self.folder / _MARK).read_bytes()) == _UNFINISHED:
            self._spare.update(os.listdir(self.folder / _LARGE))
            mark = self._finish()
        self._bytes, self.count = self._db.execute("SELECT * FROM totals").fetchone()
        if self.listeners and mark != self._seen:
            now = {entry.source: entry for entry in map(_entry, self._db.execute(_ENTRY))}
            paths = now.keys() | self.view.keys()
            self._tell({path: now.get(path) for path in paths if now.get(path) != self.view.get(path)}, mark)
        elif not self.listeners:
            self.view.clear()
            self._seen = None

    def _tell(self, changed: dict[str, Entry | None], mark: bytes) -> None:
        for path, entry in changed.items():
            if entry:
                self.view[path] = entry
            else:
                self.view.pop(path, None)
        for listener in list(self.listeners):
            listener(set(changed))
        self._seen = mark

    @property
    def entries_left(self) -> int:
        return MOST_ENTRIES - max(sum(one.count for one in group) for group in ([self], *self.company))

    def stored(self) -> int:
        """This needs no `run`."""
        with self._connected() as db:
            return int(db.execute("SELECT bytes FROM totals").fetchone()[0])

    def get(self, path: str) -> Entry | None:
        row = self._db.execute(f"{_ENTRY} WHERE path = ?", (_raw(path),)).fetchone()
        return _entry(row) if row else None if path else ROOT

    def below(self, folder: str, depth: int = _DEEPEST) -> Iterator[Entry]:
        """The shallowest come first."""
        start = _raw(f"{folder}/".lstrip("/"))
        end = start[:-1] + b"0" if start else b"\xff" * 256
        for level in range(top := start.count(b"/"), top + depth):
            query = f"{_ENTRY} WHERE depth = ? AND path > ? AND path < ? ORDER BY path"
            row = None
            for row in self._db.execute(query, (level, start, end)):
                yield _entry(row)
            if not row:
                return

    @contextlib.contextmanager
    def reading(self, entry: Entry) -> Iterator[IO[bytes]]:
        """It raises `FileNotFoundError` if the file has been replaced. Once it is open, that no longer matters."""
        if entry.size > SMALL:
            with open(self.folder / _LARGE / content_of(entry), "rb") as file:
                yield file
            return
        with self._connected() as db:
            data = self._small(db, entry)
        yield data

    @staticmethod
    def _small(db: sqlite3.Connection, entry: Entry) -> IO[bytes]:
        if not (
            row := db.execute("SELECT data FROM small WHERE content = ?", (content_of(entry),)).fetchone()
        ):
            raise failure(errno.ENOENT)
        return io.BytesIO(row[0])

    @contextlib.contextmanager
    def changing(self, ceiling: float) -> Iterator[None]:
        """Around the methods below. All of it is on the disk at the end, or none. `ceiling` bounds the `Use`."""
        db, self._changed = self._db, {}
        before = self._bytes, self.count
        self._mark(_UNFINISHED)
        try:
            with db:
                yield
                self._use.by_volume[self.id] = self._bytes
                if self._bytes > before[0] and self._use.total > ceiling:
                    raise failure(errno.EDQUOT)
                db.execute("UPDATE totals SET bytes = ?, entries = ?", (self._bytes, self.count))
                db.executemany("DELETE FROM small WHERE content = ?", zip(self._unused()))
                fsync(self.folder / _LARGE)
        except BaseException:
            self._changed, (self._bytes, self.count) = {}, before
            self._use.by_volume[self.id] = self._bytes
            raise
        finally:
            changed, self._changed, mark = self._changed, {}, self._finish()
            if self._seen is not None:
                self._tell(changed, mark)
        db.execute("PRAGMA wal_checkpoint")  # the one at the close would keep readers waiting

    def _mark(self, mark: bytes) -> None:
        with open(self.folder / _MARK, "r+b") as file:
            file.write(mark)
            file.truncate()

    def _unused(self) -> list[str]:
        query = "SELECT 1 FROM entries WHERE content = ?"
        return [name for name in self._spare if name and not self._db.execute(query, (name,)).fetchone()]

    def _finish(self) -> bytes:
        for name in self._unused():
            (self.folder / _LARGE / name).unlink(missing_ok=True)
        self._spare.clear()
        self._mark(mark := os.urandom(8))
        return mark

    def copy(self, entry: Entry, to: IO[bytes]) -> None:
        with self.reading(entry) if entry.size > SMALL else self._small(self._db, entry) as file:
            shutil.copyfileobj(file, to, 1 << 20)

    def keep(self, draft: Path) -> str:
        """Takes a file in as content, and returns that one's name."""
        self._spare.add(name := os.urandom(8).hex())
        if draft.stat().st_size > SMALL:
            fsync(draft)
            draft.rename(self.folder / _LARGE / name)
        else:
            self._db.execute("INSERT INTO small VALUES (?, ?)", (name, draft.read_bytes()))
        return name

    def put(self, path: str, entry: Entry | None) -> None:
        """None removes. An entry is `versioned`, and a missing folder above it is made, for the same owner."""
        old, above = self.get(path), self.get(parent(path))
        if entry and not above:
            self.put(parent(path), versioned(ROOT._replace(mtime=time.time_ns(), owner=entry.owner or USER)))
        elif entry and above and not above.is_folder:
            raise failure(errno.ENOTDIR)
        if old and old.is_folder and not (entry and entry.is_folder) and any(self.below(path, 1)):
            raise failure(errno.ENOTEMPTY)
        if entry:
            row = _raw(path), path.count("/"), content_of(entry), *entry[:5], *(entry.owner or USER)
            self._db.execute(f"REPLACE INTO entries VALUES ({', '.join('?' * len(row))})", row)
        else:
            self._db.execute("DELETE FROM entries WHERE path = ?", (_raw(path),))
        self._changed[path] = self.get(path)
        self._bytes += charge(entry) - charge(old)
        self.count += (growth := count_of(entry, path) - count_of(old, path))
        if growth > 0 and self.entries_left < 0:
            raise failure(errno.EDQUOT)
        self._spare.add(content_of(old) if old else "")
