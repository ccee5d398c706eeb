"""A volume as the host's side of one machine's rounds. Its policy is that all lands, file by file."""

from __future__ import annotations

import contextlib
import errno
import tempfile
import time
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any, TypeVar

from zeish_guest.workspace.tree import join
from zeish_kernel.errors import HostError, MachineError
from zeish_kernel.settings import Settings
from zeish_kernel.workspace.entries import Change, Entry
from zeish_kernel.workspace.host_tree import HostTree, Landed
from zeish_kernel.workspace.kinds import Bundles
from zeish_kernel.workspace.layout import Layout
from zeish_kernel.workspace.ledger import Ledger
from zeish_kernel.workspace.parties import User
from zeish_kernel.workspace.project import Project
from zeish_kernel.workspace.volumes import volume as stored
from zeish_kernel.workspace.volumes.volume import Volume
from zeish_kernel.workspace.volumes.volumes import Volumes

T = TypeVar("T")
FULL = (
    f"the storage is used up, or a sandbox's volumes have {stored.MOST_ENTRIES:,} files: "
    "it follows once files or snapshots have been deleted"
)
_SEEN_AS = {
    # Another writer has changed a folder since the plan.
    **dict.fromkeys((errno.ENOTEMPTY, errno.ENOTDIR), stored.failure(errno.ESTALE)),
    **dict.fromkeys((errno.EDQUOT, errno.ENOSPC), OSError(errno.EDQUOT, FULL)),
}


@dataclass(frozen=True)
class _Place(Layout):
    mounted_at: str = ""

    @property
    def guest_root(self) -> str:
        return self.mounted_at

    def from_notebook(self, path: str) -> str:
        return join(self.mounted_at, path)


class _Spool(tempfile.SpooledTemporaryFile[bytes]):
    def __init__(self, scratch: str, count: Callable[[int], None]) -> None:
        super().__init__(1 << 20, dir=scratch)
        self._count = count

    def write(self, data: Any) -> int:
        try:
            self._count(len(data))
            return super().write(data)
        except OSError as error:
            raise HostError(
                f"Its files found no room on the host ({error.strerror})", "delete files or snapshots"
            ) from None


class _NoBundles(Bundles):
    def see(self, path: str, is_folder: bool) -> None:
        pass

    def unit(self, path: str, start: str) -> str:
        return path


class _Listing(Project):
    """All mounts of a volume share one table, which the volume keeps current."""

    def __init__(self, volume: Volume, layout: Layout, ledger: Ledger) -> None:
        super().__init__(layout, Settings(workspace="direct"), ledger, lambda path: None, set())
        self._volume, self.bundles = volume, _NoBundles()
        self.view = self.own = volume.view

    def hear(self, paths: set[str]) -> None:
        for follower in self.followers:
            follower.update(paths)

    def is_stale(self) -> bool:
        return self._volume.is_stale()

    def has(self, path: str) -> bool:
        return path in self.view

    def is_locked(self, path: str) -> bool:
        return False

    @contextlib.contextmanager
    def reading(self, entry: Entry) -> Iterator[tuple[IO[bytes], int]]:
        with self._volume.reading(entry) as file:
            yield file, entry.size


class HostSide(HostTree):
    project: _Listing
    unkept_bits, shows_progress, adds_lines = 0, False, True
    conflict = "Another writer has changed {} too. Its version keeps the name, and this sandbox's is {}."
    objection = staticmethod(stored.objection)

    def __init__(self, user: User, volumes: Volumes, mounted: Mapping[str, Volume], path: str) -> None:
        """`mounted` is all that the machine has."""
        volume, self._company = mounted[path], [*mounted.values()]
        self._volumes, self._volume, self._ceiling = volumes, volume, 0.0
        super().__init__(user, _Place(volume.folder, "", volume.name, False, mounted_at=path))
        volume.listeners.append(self.project.hear)
        volume.company.append(self._company)

    def _make_project(self, user: User, layout: Layout) -> Project:
        return _Listing(self._volume, layout, self.ledger)

    async def run(self, work: Callable[[Project], T]) -> T:
        def while_listening() -> T:
            if self.project.hear not in self._volume.listeners:
                raise MachineError("The machine has ended.")
            return work(self.project)

        return await self._volume.run(while_listening)

    async def measure(self) -> None:
        self._ceiling = await self._volumes.ceiling()

    def room(self) -> tuple[float, int, str]:
        return self._ceiling - self._volumes.use.total, self._volume.entries_left, FULL

    @contextlib.contextmanager
    def spool(self) -> Iterator[IO[bytes]]:
        """What comes may be to replace all that the volume has."""
        use = self._volumes.use
        with (
            use.arrival(self._ceiling + use.by_volume.get(self._volume.id, 0)) as count,
            _Spool(self.project.scratch, count) as spool,
        ):
            yield spool

    def frees(self, old: Entry) -> bool:
        return True

    def land(self, changes: Mapping[str, Change], given: Mapping[str, str], unsent: Container[str]) -> Landed:
        """All of them or none, so that no rename lands as a deletion."""
        removals = sorted((path for path in changes if not changes[path].entry), reverse=True)
        try:
            with self._volume.changing(self._ceiling):
                for path in (*removals, *sorted(path for path in changes if changes[path].entry)):
                    self._volume.put(path, self._entry(path, changes[path]))
        except OSError as error:
            return Landed(failed=dict.fromkeys(changes, _SEEN_AS.get(error.errno or 0, error)))
        return Landed()

    def _entry(self, path: str, change: Change) -> Entry | None:
        (entry, patch, basis, is_same), old = change, self.project.view.get(path)
        if not entry or entry is old:
            return entry
        if not entry.is_file:
            return stored.versioned(entry._replace(mtime=time.time_ns()))
        if basis and not (patch and (patch.pieces or patch.size != basis.size)):
            return stored.versioned(entry._replace(size=basis.size), stored.content_of(basis), basis)
        assert patch
        draft = self._volumes.store.scratch()
        try:
            with draft.open("wb") as file:
                if basis:
                    self._volume.copy(basis, file)
                    file.flush()
                patch.write_to(file.fileno())
            content = self._volume.keep(draft)
        finally:
            draft.unlink(missing_ok=True)
        return stored.versioned(entry._replace(size=patch.size), content, old if is_same else None)

    def exact(self, path: str, version: str) -> Entry | None:
        entry = self.project.view.get(path)
        return entry if entry and entry.is_file and entry.version == version else None

    def close(self) -> None:
        self._volume.listeners.remove(self.project.hear)
        self._volume.company.remove(self._company)
