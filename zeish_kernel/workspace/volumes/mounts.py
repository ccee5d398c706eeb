"""A sandbox's volumes, beside any workspace of its own. Each of its machines runs rounds with each of them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from zeish_guest.workspace.tree import within
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.tasks import log
from zeish_kernel.errors import GuestError, HostError, RequestRefused
from zeish_kernel.link import CALL_LIMIT, Reply, Weighed
from zeish_kernel.machine.machine import Machine
from zeish_kernel.workspace import reports
from zeish_kernel.workspace.file_sync import FileSync
from zeish_kernel.workspace.parties import Guest, Say, Stream, User
from zeish_kernel.workspace.volumes import volume as stored
from zeish_kernel.workspace.volumes.host_side import FULL, HostSide
from zeish_kernel.workspace.volumes.volume import Volume
from zeish_kernel.workspace.volumes.volumes import Volumes
from zeish_kernel.workspace.workspace import Workspace

_LONGEST_WAIT = 900
"""A guest that lets its files trickle must not put off its own kill for ever."""
_MOST_OPEN, _MOST_LINES = 4, 30
_MOST_HELD = 192 << 20
"""Of what one machine says of its volumes. By estimate an honest one needs half for `MOST_ENTRIES` new files."""
_LISTINGS = ("volume.begin", "volume.changes")


def _key(path: str, volume: Volume) -> str:
    """A machine keeps what it has of a volume only while that stays at the same path."""
    return sha256(f"{volume.id}{path}".encode()).hexdigest()[:32]


@dataclass
class _Addressed:
    """A `Stream` whose first message names the volume."""

    stream: Stream
    more: dict[str, str]

    async def send(self, data: dict[str, Any], *blobs: bytes) -> None:
        more, self.more = self.more, {}
        await self.stream.send(data | more, *blobs)

    async def receive(self) -> Reply:
        return await self.stream.receive()

    def __aiter__(self) -> AsyncIterator[Reply]:
        return aiter(self.stream)


class _Mount:
    """The `Guest` whose tree is one volume of a machine."""

    def __init__(
        self, machine: Guest, key: str, host: HostSide, say: Say, lock: asyncio.Lock, mounts: list[_Mount]
    ) -> None:
        """`mounts` are all of the machine's."""
        self.tasks, self.died, self._mounts = machine.tasks, machine.died, mounts
        self._weights: dict[str, int] = {}
        """Of its last listings, which the host keeps."""
        self.sync = FileSync(host, self._tell, lock)
        self._machine, self._key, self._say = machine, {"volume": key}, say
        self._was_full = False

    def _tell(self, text: str) -> None:
        self._was_full |= FULL in text
        self._say(text)

    @contextlib.contextmanager
    def open(self, service: str, limit: int = CALL_LIMIT) -> Iterator[Stream]:
        with self._machine.open(service.replace("tree.", "volume."), limit) as stream:
            yield _Addressed(stream, self._key)

    async def call(
        self, service: str, args: dict[str, Any] | None = None, *blobs: bytes, **options: Any
    ) -> Reply:
        service = service.replace("tree.", "volume.")
        reply = await self._machine.call(service, (args or {}) | self._key, *blobs, **options)
        if service in _LISTINGS and isinstance(reply, Weighed):
            held = sum(mount.held for mount in self._mounts) - self._weights.get(service, 0)
            if held + reply.weight > _MOST_HELD:
                raise GuestError("The sandbox has far too many files in its volumes", cure="delete some")
            self._weights[service] = reply.weight
        return reply

    @property
    def held(self) -> int:
        return sum(self._weights.values()) + sum(peer.growth for peer in self.sync.peers)

    async def begin(self) -> None:
        try:
            await self.call("tree.ping")
        except GuestError as error:
            if error.kind != "NotMounted":
                raise
            raise RequestRefused(
                f"No volume can be mounted at {self.sync.host.project.layout.guest_root} ({error.cause})",
                "choose a folder, or a path that is free",
            ) from None
        await self.sync.attach(self, "wake")

    async def round(self, deadline: float, both_ways: bool) -> str:
        """Returns what of the machine's isn't in the volume, if anything."""
        sync, layout = self.sync, self.sync.host.project.layout
        if both_ways and self._was_full:  # each call says that a write is still refused
            self._was_full = False
            sync.told.clear()
        try:
            async with asyncio.timeout_at(deadline):
                if await sync.sync(self, log.debug, if_host_has_news=not both_ways):
                    return ""
            return reports.some(sync.of(self)[0].unsent, layout.from_notebook)
        except (GuestError, HostError, TimeoutError) as error:
            why = str(error) or "Its files are still on their way."
            sync.say(f"{layout.guest_root} is out of step with its volume. {why}")
            return f"the latest changes in {layout.guest_root}"


class WithVolumes(Workspace):
    def __init__(
        self,
        user: User,
        volumes: Volumes,
        mounted: Mapping[str, Volume],
        on_loss: Callable[[str], None],
        **options: Any,
    ) -> None:
        """`mounted` is by the path in the machine. `on_loss` hears what a machine that has ended took with it."""
        super().__init__(user, **options)
        self._volumes, self._mounted, self._on_loss = volumes, mounted, on_loss
        self._mounts: dict[Guest, list[_Mount]] = {}
        self._own: Guest | None = None
        """The last machine that the session has used."""
        self._unsent = ""
        """What the volumes lacked of that one when its last call ended. A pause keeps it, and so is no loss."""
        self._say: Say = user.notify
        self._lines = 0

    def _tell(self, text: str) -> None:
        """Lines pile up while nobody calls."""
        self._lines += 1
        self._say(text if self._lines <= _MOST_LINES else "More such lines about its volumes are left out.")

    @property
    def in_use(self) -> bool:
        return True

    def check(self) -> bool:
        root = self._layout.guest_root if self._layout else ""
        for path in self._mounted:
            for taken in filter(None, [root, *(self._data.mounts if self._data else ())]):
                if within(path, taken) or within(taken, path):
                    raise RequestRefused(
                        f"A volume at {path} would overlap the host's files at {taken}", "mount it elsewhere"
                    )
        return super().check()

    def wake_args(self, reason: str) -> dict[str, Any]:
        volumes = {_key(path, volume): path for path, volume in self._mounted.items()}
        return super().wake_args(reason) | {"volumes": volumes}

    async def attach(self, machine: Guest, reason: str) -> None:
        """For a volume each machine only wakes: the base that it carries tells it what has changed since."""
        if isinstance(machine, Machine) and not machine.sandboxd.has_volumes:
            raise RequestRefused(
                "This snapshot is from before 0.2.0, and its machine can't mount volumes",
                "use it in a sandbox without `volume_mounts`, or copy its files into a new sandbox",
            )
        if reason != "clone" and self._own and self._own in self._mounts:
            await self._rounds(self._own, both_ways=True)
        await super().attach(machine, reason)
        await self._check_count()
        self._own = self._own or machine
        mounts = self._mounts[machine] = []
        machine.died.add_done_callback(lambda _: self._forget(machine))
        # However many it has, they take only a few of the host's descriptors and threads.
        lock, open_files = asyncio.Lock(), asyncio.Semaphore(_MOST_OPEN)
        for path, volume in self._mounted.items():
            (host := HostSide(self._user, self._volumes, self._mounted, path)).open_files = open_files
            mounts.append(_Mount(machine, _key(path, volume), host, self._tell, lock, mounts))
        for mount in mounts:
            await mount.begin()

    async def _check_count(self) -> None:
        """Once they are mounted, it is a write that is refused."""
        if self._mounts or len(self._mounted) < 2:
            return
        for volume in self._mounted.values():
            with contextlib.suppress(HostError):  # its first round says what is wrong
                await volume.run(lambda: None)
        if (count := sum(volume.count for volume in self._mounted.values())) > stored.MOST_ENTRIES:
            raise RequestRefused(
                f"A sandbox's volumes may have {stored.MOST_ENTRIES:,} files together, and these have {count:,}",
                "mount fewer, or delete files from them",
            )

    def _forget(self, machine: Guest) -> None:
        for mount in self._mounts.pop(machine):
            mount.sync.host.close()

    async def _rounds(self, machine: Guest, *, both_ways: bool) -> str:
        if machine not in self._mounts:
            raise machine.died.result()
        self._lines, deadline = 0, asyncio.get_running_loop().time() + patience(_LONGEST_WAIT)
        return ", ".join(
            filter(None, [await one.round(deadline, both_ways) for one in self._mounts[machine]])
        )

    async def catch_up(self, machine: Guest, say: Say | None = None, *, both_ways: bool = False) -> None:
        self._own, self._say, self._unsent = machine, say or self._say, ""
        await self._rounds(machine, both_ways=both_ways)
        await super().catch_up(machine, say, both_ways=both_ways)

    async def sync(self, machine: Guest, say: Say | None = None, *, no_files: bool = False) -> bool:
        self._own = machine
        self._unsent = "" if no_files else await self._rounds(machine, both_ways=True)
        return await super().sync(machine, say, no_files=no_files) and not self._unsent

    async def finish_clone(self, clone: Guest) -> None:
        if unsent := await self._rounds(clone, both_ways=True):
            raise HostError(f"The clone has ended with files that aren't in its volume: {unsent}")

    async def complete(self, machine: Guest) -> None:
        raise RequestRefused("Clones on other hosts can't reach this sandbox's volumes", "leave `on` out")

    async def close(self) -> None:
        if self._unsent:
            self._on_loss(f"It ended with files that aren't in its volume: {self._unsent}.")
        await super().close()
