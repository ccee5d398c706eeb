"""A running VM."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

from zeish_kernel.base import incidents
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.locks import OwnedFolder
from zeish_kernel.base.sizes import format_size
from zeish_kernel.base.stamps import boot_id
from zeish_kernel.base.tasks import Tasks, log, to_the_end
from zeish_kernel.errors import GuestError, MachineError, SnapshotDamaged, ZeishError
from zeish_kernel.images import catalog, linux
from zeish_kernel.link import CALL_LIMIT, Channel, Link, Reply
from zeish_kernel.machine import choice, folders, initramfs
from zeish_kernel.machine.salvage import salvage
from zeish_kernel.machine.sandboxd import Sandboxd
from zeish_kernel.machine.shared_files import SharedFiles
from zeish_kernel.machine.space import Space
from zeish_kernel.network.network import Network
from zeish_kernel.network.policy import Policy
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.records import Manifest, Moment, Node, Platform, Ref
from zeish_kernel.vmm import driver
from zeish_kernel.vmm.launch import Launcher
from zeish_kernel.vmm.pages.tracee import TracingFailed

if TYPE_CHECKING:
    from zeish_kernel.machine.standalone import Standalone

# The guest is one trust domain, so it pays for no defence of one of its processes against another.
_COMMAND_LINE = (
    "console=ttyS0 quiet loglevel=3 panic=-1 oops=panic mitigations=off init_on_alloc=0 "
    "no_timer_check cryptomgr.notests transparent_hugepage=madvise apparmor=0 audit=0"
)
_CLOCK_TOLERANCE = 0.5
_BULK = 64 << 20


class Machine:
    """Make one with `start`, and end it with `stop`. It dies with this process in any case."""

    driver: driver.Driver
    _may_trace: ClassVar[bool] = True
    """Whether this host lets a VMM be traced, as far as is known."""
    _saving_rate: ClassVar[float] = 0
    """Bytes a second, at the best that a large snapshot has shown."""

    def __init__(self, runtime: Runtime, platform: Platform, origin: Node) -> None:
        policy = Policy.parse(runtime.settings.network)
        self.runtime = runtime
        self.platform = platform
        self.origin = origin
        self.node = origin
        """The snapshot that the next one will descend from."""
        self.tasks = Tasks(self._task_failed)
        """Work that ends when the machine does."""
        self.died: asyncio.Future[MachineError] = asyncio.get_running_loop().create_future()
        """Why it ended, whether or not `stop` was the cause. How to go on is for its owner to say."""
        self._store = runtime.store
        self._own = OwnedFolder(folders.parent(runtime.home))
        self.id = self._own.path.name
        self.folder = self._own.path / folders.WORK
        self.launcher = Launcher(self.folder, tap="net" in platform.hardware.devices)
        self.network = Network(self, policy)
        self.sandboxd = Sandboxd()
        self._pins: list[Node] = []
        self.files = SharedFiles(self._store, self.folder, platform)
        self._written = 0  # by the VMM, at the last snapshot
        self._damage_reported = False
        self._busy = asyncio.Lock()  # the link is connecting, or quiet for a snapshot
        self._stopping: asyncio.Task[None] | None = None
        resets = choice.driver_class(platform.vmm.name).link_resets
        self.link = Link(lambda: self.driver.connect(), resets=resets, on_trouble=self._link_trouble)

    @classmethod
    async def start(
        cls,
        runtime: Runtime,
        origin: Node,
        *,
        role: str,
        platform: Platform | None = None,
        rescue: bool = False,
    ) -> Machine:
        """Run on from a pinned node. With `platform`, boot that afresh on the node's disk instead.

        The link is left for `connect`, so that the first calls can travel with its hello.
        `rescue` tells a booting guest that only its files are wanted.
        """
        with runtime.store.needing_room():
            machine = cls(runtime, platform or await choice.loader(runtime, origin), origin)
            try:
                await machine._launch(role, boot=platform is not None, rescue=rescue)
            except BaseException as error:
                await machine.stop()
                if isinstance(error, TracingFailed):
                    log.info("Snapshots will get memory files of their own. %s", error)
                    cls._may_trace = False
                    return await cls.start(runtime, origin, role=role, platform=platform, rescue=rescue)
                if isinstance(error, MachineError | ConnectionError | TimeoutError):
                    raise machine._start_failure(error, loading=platform is None) from error
                raise
        return machine

    async def _launch(self, role: str, *, boot: bool, rescue: bool) -> None:
        platform, folder, store = self.platform, self.folder, self._store

        def prepare() -> bytes:
            self._pins.append(store.pin(self.origin.id))
            self.launcher.make_folder()
            self.files.link(
                self.origin, memory=not boot, rescue=rescue, overlays=self.takes_overlay(platform)
            )
            return b"" if boot else store.state(self.origin)

        state = await to_the_end(store.call(prepare))
        layers, manifest = self.files.layers, Manifest(platform, Moment("disk")).dumps()
        facts = platform.vmm.name, platform.image_name, platform.hardware.memory, time.time(), self.origin.id
        self.record = folders.Record(
            self.runtime.label, role, os.getpid(), *facts, layers, manifest=manifest, boot=boot_id()
        )
        self.record.write(self._own.path)
        kind = choice.driver_class(platform.vmm.name)
        self.driver = kind(platform.vmm, platform.hardware, folder, layers, self.launcher)
        self.driver.memory.overlay = self.files.overlay
        self._space = Space(self.driver, self.link, self.open, self.call, self._busy)
        if boot:
            kernel = await asyncio.to_thread(linux.verified, self.runtime.home, self.runtime.progress)
            image = catalog.by_id(self.runtime.home, platform.image)
            os.link(kernel.vmlinux, folder / driver.KERNEL)
            (folder / driver.INITRAMFS).write_bytes(initramfs.build(kernel, image))
            with (folder / driver.MEMORY).open("wb") as zeros:
                zeros.truncate(platform.hardware.memory)
            self.node = replace(self.origin, memory=None)
            await self.driver.boot(f"{_COMMAND_LINE} zeish.rescue" if rescue else _COMMAND_LINE)
        else:
            await self.driver.load(state)
        self.driver.process.exited.add_done_callback(
            lambda exited: self._fail(self._exit_error(exited.result()))
        )
        self.tasks.spawn(self._follow_clock())
        self.tasks.spawn(self._space.release_memory())
        self._take_role()

    async def hand_to(self, runtime: Runtime) -> None:
        """Make a spare the kernel of a runtime with the same store."""
        self.runtime = runtime
        self.record.label, self.record.role, self.record.started = runtime.label, "kernel", time.time()
        with self._store.needing_room():
            self._take_role()
        runtime.networks.add(self.network)
        await self.network.change(Policy.parse(runtime.settings.network))

    def _take_role(self) -> None:
        self.link.wire.room = self.runtime.allowance.largest_message
        if lack := self.launcher.support.no_jail:
            self.announce(f"VMMs here run without a jail, because {lack.cause}. {lack.cure}")
        if self.driver.notice:
            self.announce(self.driver.notice)
        if self.role == "kernel":
            self.driver.hold_room()
        self.record.vmm_pid = self.driver.process.pid
        self.record.write(self._own.path)

    @property
    def role(self) -> str:
        """`kernel`, `clone`, `spare`, `template` or `rescue`."""
        return self.record.role

    @classmethod
    def takes_overlay(cls, platform: Platform) -> bool:
        """Whether such a machine can do without a memory file of its snapshot's own."""
        return cls._may_trace and choice.driver_class(platform.vmm.name).takes_overlay

    def announce(self, text: str) -> None:
        """Tell the user of something that the host lacks, once for a home. `%vm` always shows it."""
        said = self.runtime.home.folder("cache") / f"announced-{sha256(text.encode()).hexdigest()[:16]}"
        if self.record.role == "kernel" and not said.exists():
            self.runtime.notify(text)
            with contextlib.suppress(OSError):
                said.touch()

    def _start_failure(self, error: Exception, *, loading: bool) -> ZeishError:
        reason = error.cause if isinstance(error, ZeishError) else str(error)
        said = self._console_tail() or reason or "it timed out"
        saved, here = self.origin.manifest.platform.vmm, self.platform.vmm
        if loading and saved.version != here.version:
            cause = f"{choice.describe(saved)} saved it and {choice.describe(here)} refuses it ({said})"
            return choice.mismatch(self.origin, cause)
        return MachineError(f"{choice.describe(here)} didn't start ({said})", "run `zeish doctor`")

    async def connect(self, seconds: float = 60) -> None:
        async with self._busy:
            await self._connect(seconds)

    async def greet(self) -> None:
        """Connect, unless that has been done."""
        async with self._busy:
            if not self.link.abilities:
                await self._connect(60)

    async def _connect(self, seconds: float) -> None:
        try:
            lag = await self.link.connect(patience(seconds))
        except MachineError as error:
            self._fail(error)
            raise self.died.result() from None
        self.sandboxd = Sandboxd.of(self.link.abilities)
        await self._set_clock(lag)

    async def _follow_clock(self) -> None:
        """A guest's clock stands still while the host sleeps, and so does the host's monotonic one."""
        offset = time.time() - time.monotonic()
        while True:
            await asyncio.sleep(1)
            if (lag := abs((now := time.time() - time.monotonic()) - offset)) >= _CLOCK_TOLERANCE:
                offset = now
                with contextlib.suppress(
                    GuestError
                ):  # it is too busy to answer, and the next snapshot sets it
                    await self._set_clock(lag)

    async def _set_clock(self, lag: float) -> None:
        """`lag` is how wrong it may be."""
        for _ in range(3):
            if lag < _CLOCK_TOLERANCE:
                break
            began = time.time()
            await self.call("clock", {"time": began}, seconds=20)
            lag = time.time() - began

    def open(self, service: str, limit: int = CALL_LIMIT) -> Channel:
        """A channel to one of sandboxd's services, whose first message must be the arguments."""
        if service.startswith("tree.") and not self.sandboxd.has_workspace:
            return self._standalone.open(service, limit)
        self.sandboxd.check(service)
        return self.link.open(service, limit)

    @cached_property
    def _standalone(self) -> Standalone:
        from zeish_kernel.machine.standalone import Standalone

        return Standalone(self.link, lambda: catalog.by_id(self.runtime.home, self.platform.image))

    async def call(
        self,
        service: str,
        args: dict[str, Any] | None = None,
        *blobs: bytes,
        limit: int = CALL_LIMIT,
        seconds: float | None = 60,
    ) -> Reply:
        """Call a service that gives one answer."""
        if reply := self.sandboxd.stand_in(service):
            return reply
        with self.open(service, limit) as channel:
            try:
                async with asyncio.timeout(seconds and patience(seconds)):
                    await channel.send(args or {}, *blobs)
                    reply = await channel.receive()
                return self.sandboxd.amended(service, reply)
            except TimeoutError:
                raise GuestError(
                    f"The guest didn't answer `{service}`", "Timeout", cure="restart the kernel"
                ) from None

    async def snapshot(
        self, moment: Callable[[], Moment], refs: Sequence[Ref] = (), node_id: str | None = None
    ) -> Node:
        """Save the machine, which runs on. `moment` is asked once the link is quiet.

        The node stays pinned until the next snapshot or `stop`. A failure publishes nothing and loses
        nothing: the next snapshot holds these changes too.
        """
        return await to_the_end(self._snapshot(moment, refs, node_id))

    async def _snapshot(self, moment: Callable[[], Moment], refs: Sequence[Ref], node_id: str | None) -> Node:
        self._store.require_room()
        # The first snapshot imports NumPy, which takes as long as the guest's sync.
        await asyncio.gather(self._sync_disk(), self._store.call(self._prepare_snapshot))
        from zeish_kernel.store.pages import PageWriter

        store = self._store
        memory, disk, began = store.scratch(), store.scratch(), time.monotonic()
        async with self._busy:
            try:
                try:
                    await self.link.pause()
                    manifest = Manifest(self.platform, moment())
                    with store.needing_room(), PageWriter(memory) as pages:
                        state = await self.driver.capture(pages, disk)
                        pages.finish()
                finally:
                    await self._connect(60)
                size = memory.stat().st_size
                async with self._storing(refs, size + (disk.stat().st_size if disk.exists() else 0)):
                    node = await asyncio.to_thread(
                        store.publish,
                        manifest,
                        parent=self.node,
                        memory=memory,
                        disk=disk,
                        state=state,
                        refs=refs,
                        node_id=node_id,
                        memory_checksum=pages.checksum,
                    )
            finally:
                memory.unlink(missing_ok=True)
                disk.unlink(missing_ok=True)
            if size >= _BULK:
                Machine._saving_rate = max(self._saving_rate, size / (time.monotonic() - began))
            self.node, self._written = node, self.driver.memory.written()
            self._pins.append(node)
            if len(self._pins) > 2:
                await store.call(store.unpin, self._pins.pop(1))
            await self.driver.settle()
        return node

    def _storing(self, refs: Sequence[Ref], size: int) -> contextlib.AbstractAsyncContextManager[None]:
        """A snapshot with no reference ends with its clones, and a template is nobody's."""
        if not refs or self.role == "template":
            return contextlib.nullcontext()
        return self.runtime.allowance.storing(size, self.node, refs)

    async def snapshot_takes_over(self, seconds: float) -> bool:
        """Whether the next is known to, from the memory that the guest has filled since the last."""
        memory, enough = self.driver.memory, self._written + seconds * self._saving_rate
        if not self._saving_rate or memory.written() <= enough:
            return False
        await self._space.find_free_pages()
        return await asyncio.to_thread(memory.written_in_use) > enough

    async def report_damage(self) -> None:
        """Raise, once, if a file that the machine runs on has been damaged."""
        if not self._damage_reported and not self.files.untouched:
            try:
                await self._store.call(self.files.verify)
            except SnapshotDamaged:
                self._damage_reported = True
                raise

    async def _sync_disk(self) -> None:
        synced, _ = await asyncio.gather(self.call("sync", seconds=600), self._space.find_free_pages())
        if synced.data.get("freed"):
            await self._space.release_disk()
        if synced.data.get("write_failed"):
            self.runtime.notify(
                "Some writes to the machine's disk have failed, as they do while the host's disk is full. "
                "Files written since its last snapshot may be damaged: free some space, and go back to one."
            )

    def _prepare_snapshot(self) -> None:
        import_module("numpy")
        self.files.verify()
        try:
            self._store.verify(self.node)
        except SnapshotDamaged as error:
            cause = f"{error.cause}, and a snapshot of this machine would rest on it"
            raise SnapshotDamaged(cause, error.cure) from None

    async def stop(self, keep_disk: Ref | None = None) -> None:
        """End the VM and delete its files. `keep_disk` first saves its disk under that reference.

        If that fails, the folder is left like a killed process's, with the disk in it.
        """
        if not self._stopping:
            self._stopping = asyncio.create_task(self._stop(keep_disk))
        await asyncio.shield(self._stopping)

    async def _stop(self, keep_disk: Ref | None) -> None:
        self._fail(MachineError("The machine has been stopped."))
        try:
            await self.tasks.cancel()
            await self.network.stop()
            async with self._busy:
                if hasattr(self, "driver"):
                    await self.driver.stop()
                    self.driver.memory.close()
            if keep_disk:
                await self._store.call(salvage, self._store, self._own.path, self.record, keep_disk)
                keep_disk = None
        finally:
            await self._store.call(self._clear, delete=not keep_disk)

    def _clear(self, *, delete: bool) -> None:
        self.launcher.close()
        try:
            if delete:
                folders.release(self._own.path)
                folders.delete(self.runtime.home, self._own.path)
        except OSError as error:
            log.warning("A stopped machine's folder is left for the next start to delete. %s", error)
        finally:
            self._own.abandon()
            self.files.close()
        for node in self._pins:
            self._store.unpin(node)

    def _fail(self, error: MachineError) -> None:
        if not self.died.done():
            self.died.set_result(error)
            self.link.close(error)
            if process := getattr(getattr(self, "driver", None), "process", None):
                process.kill()

    def _task_failed(self, error: BaseException) -> None:
        if not isinstance(error, MachineError):
            log.error("A machine's task failed", exc_info=error)
            error = MachineError(f"The machine was stopped after an internal error ({error!r}).")
        self._fail(error)

    def _link_trouble(self, error: MachineError | None) -> None:
        if error:
            self._fail(error)
        elif not self.died.done():
            self.tasks.spawn(self._reconnect())

    async def _reconnect(self) -> None:
        if self.driver.link_resets:
            await self.connect()
        else:  # the stream ends only with the VMM, whose exit will say why
            await asyncio.wait([self.driver.process.exited], timeout=5)
            raise MachineError("The link to the machine broke.")

    def _console_tail(self) -> str:
        process = getattr(getattr(self, "driver", None), "process", None)
        lines = re.sub(r"[^\x20-\x7e\n]", "", process.output if process else "").strip().splitlines()
        return " ".join(lines[-2:])[-300:]

    def out_of_memory(self) -> MachineError:
        size = format_size(self.platform.hardware.memory)
        then = " (after a restart, `%recover --all` brings the variables)" * self.runtime.settings.magics
        return MachineError(
            f"The kernel ran out of memory (the machine has {size})",
            f"raise the `memory` setting{then} or hold less at once",
        )

    def _exit_error(self, code: int) -> MachineError:
        console = re.sub(r"[^\x20-\x7e\n]", "", self.driver.process.output)
        if panic := re.findall(r"Kernel panic - not syncing: (.{1,120})", console):
            log.warning("The guest's console ended with:\n%s", console[-6000:])
            if "deadlocked on memory" in panic[-1]:  # the OOM killer found nothing to kill
                return self.out_of_memory()
            incidents.record(self.runtime.home, "guest panic", console[-20000:])
            cause = f"The guest's Linux panicked ({panic[-1].strip()})"
            if "Attempted to kill init" in panic[-1]:
                before = console.partition("Kernel panic")[0].strip().splitlines()[-3:-1]
                cause = f"The guest's init ended ({' '.join(before)[-300:]})"
        elif code in (-signal.SIGKILL, 128 + signal.SIGKILL):
            cause = "The VMM was killed, by someone or because the host ran out of memory (see `memory`)"
        elif code in (-signal.SIGBUS, 128 + signal.SIGBUS):
            cause = "The VMM couldn't get a page of its memory file, which is cut short or on a full tmpfs"
        elif code:
            cause = f"The VMM ended with status {code} ({self._console_tail()})"
        else:
            cause = "The guest shut itself down"
        return MachineError(f"{cause}.")
