"""The sandboxes of one process, and the dispatch of operations to the functions that carry them out."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from zeish_kernel import magics
from zeish_kernel.api import local
from zeish_kernel.api import operations as ops
from zeish_kernel.api.exceptions import (
    InvalidArgumentException,
    SandboxNotFoundException,
    WentBackException,
    translated,
)
from zeish_kernel.api.local import PauseBusy, SavePresent, WakeSandbox
from zeish_kernel.api.operations import InSandbox, Listing, Operation, Page, PauseSandbox, ResumeSandbox
from zeish_kernel.api.records import Lifecycle, LogEntry, SandboxState
from zeish_kernel.api.shared_settings import SDK_DEFAULTS
from zeish_kernel.base.control import Listener, Target
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.home import Home
from zeish_kernel.base.tasks import Tasks, log, to_the_end
from zeish_kernel.cluster.kept import bring_home
from zeish_kernel.errors import ZeishError
from zeish_kernel.kernel import advice
from zeish_kernel.kernel.cell import Cell
from zeish_kernel.kernel.session import Session
from zeish_kernel.kernel.spares import Spares
from zeish_kernel.machine.choice import check_host
from zeish_kernel.runtime import Runtime
from zeish_kernel.sandboxes import mounting
from zeish_kernel.sandboxes.box import CURES, Box, new_info, paused
from zeish_kernel.sandboxes.origin import Origin
from zeish_kernel.sandboxes.paused import PausedSandboxes
from zeish_kernel.sandboxes.templates.shelf import Shelf
from zeish_kernel.sandboxes.unread import Unread
from zeish_kernel.settings import Settings, load
from zeish_kernel.settings.secrets import Secret, masked
from zeish_kernel.store.allowance import Allowance
from zeish_kernel.store.records import Node
from zeish_kernel.store.store import Store
from zeish_kernel.workspace.volumes.volumes import Volumes

T = TypeVar("T")
Handler = TypeVar("Handler", bound=Callable[..., Any])
_HANDLERS: dict[type[Operation[Any]], Callable[..., Any]] = {}
_REMEMBERED = 1000
_REMEMBERED_LOGS = 64
_WOKEN_SECONDS = 300
_GRACE_SECONDS = 5
_RETRY_SECONDS = 60
_FOR_KERNELS = (
    *(ops.RunProcess, ops.SendStdin, ops.ResizeTerminal, ops.SignalCommand, ops.KillCommand),
    *(ops.GetSandbox, ops.GetLogs, ops.KillSandbox, SavePresent),
)
_WAKE_NOTHING = (ops.GetSandbox, ops.GetLogs, ops.ListMetrics, ops.KillSandbox, ResumeSandbox)
_TELL_NOTHING = (ops.GetMetrics, ops.ConnectPort, PauseSandbox)
"""These may come from a dashboard or a visitor, or lose nothing by not knowing."""


def handles(*kinds: type[Operation[Any]]) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(kinds, handler))
        return handler

    return register


def page(listing: Listing[T], items: Mapping[str, T]) -> Page[T]:
    """The items after the listing's token, in the order of their keys. A token is the last key given."""
    keys = sorted(key for key in items if key > (listing.next_token or ""))
    token = keys[listing.limit - 1] if len(keys) > listing.limit else None
    result: Page[T] = listing.answer(items=[items[key] for key in keys[: listing.limit]], next_token=token)
    return result


class Host(Allowance):
    """Use it from one event loop. As it stands it trusts its caller, as an embedding program expects."""

    trusts_caller = True
    pauses_on_stop = False
    hidden: tuple[str, ...] = ()
    """What no log may hold, beside a sandbox's own variables."""

    def __init__(self, home: Home | Store, realm: str = "sandbox", spares: Spares | None = None) -> None:
        check_host()
        self.realm = realm
        """The start of its scopes' names. It lists no other realm's snapshots or paused sandboxes."""
        self.store = home if isinstance(home, Store) else Store(home, lazy=True)
        self.paused = PausedSandboxes(self.store, realm)
        self.templates = Shelf(self.store, realm)
        self.spares = spares or Spares(self.store)
        self.volumes = Volumes(self.store, realm, self.room_to_store)
        self.boxes: dict[str, Box] = {}
        self.ending: dict[str, Box] = {}
        """Those that have been killed, while their last files come out."""
        self.kernels: dict[str, Box] = {}
        """Notebooks' sessions. They aren't listed, and take only the operations of `_FOR_KERNELS`."""
        self.unread = Unread()
        self._listener: Listener | None = None
        self.tasks = Tasks()
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.stopping = False
        self.is_out_of_reach = False
        """No client can renew a `timeout` any more, so none runs out."""
        self.building: dict[str, asyncio.Task[None]] = {}
        """Builds of images and templates that go on after the request that needed them."""
        self.last_logs: OrderedDict[str, list[LogEntry]] = OrderedDict()
        """Those of the sandboxes that ended last."""
        self.paused_secrets: dict[str, tuple[datetime | None, tuple[Secret, ...]]] = {}
        """For each sandbox that it has paused: when, and the values that the record lacks."""
        self._endings: OrderedDict[str, str] = OrderedDict()

    @property
    def scopes(self) -> str:
        """A glob of its sandboxes' scopes."""
        return f"{self.realm}-*"

    async def call(self, operation: Operation[T]) -> T:
        try:
            await self._prepare(operation)
            answer: T = await _HANDLERS[type(operation)](self, operation)
        except ZeishError as error:
            raise self._explained(operation, error) from None
        return answer

    async def stream(self, operation: Operation[T]) -> AsyncGenerator[T]:
        try:
            await self._prepare(operation)
            async with contextlib.aclosing(_HANDLERS[type(operation)](self, operation)) as items:
                async for item in items:
                    yield item
        except ZeishError as error:
            raise self._explained(operation, error) from None

    async def _prepare(self, operation: Operation[Any]) -> None:
        if kernel := self.kernels.get(getattr(operation, "sandbox_id", "")):
            if not isinstance(operation, _FOR_KERNELS):
                raise InvalidArgumentException(
                    f"{kernel.session.runtime.label} is a notebook, and no sandbox."
                )
            if isinstance(operation, InSandbox | SavePresent) and not kernel.session.running:
                await kernel.session.default.started()
            if isinstance(operation, InSandbox):
                await kernel.session.sleep.wake()
                kernel.session.cache.disturb()
        if isinstance(operation, ops.OnSandbox) and not isinstance(operation, _WAKE_NOTHING):
            await self.wake_if_due(operation.sandbox_id, on_request=isinstance(operation, InSandbox))
            self._tell(operation)
        if isinstance(operation, InSandbox) and (envs := getattr(operation, "envs", None)):
            held = self.box(operation.sandbox_id).session.runtime.settings.secrets
            envs.update({name: masked(value, held) for name, value in envs.items()})

    def _tell(self, operation: ops.OnSandbox[Any]) -> None:
        """That it went back. A cell says so on its stderr, and few other answers have room for it."""
        box = self.boxes.get(operation.sandbox_id)
        if box and box.has_to_tell and not isinstance(operation, _TELL_NOTHING):
            box.has_to_tell = False
            if not isinstance(operation, ops.RunCode):
                note = box.info.went_back_note.removesuffix(".")
                raise WentBackException(note, "repeat this call, which did nothing, to go on from there")

    def attend(self, session: Session, shut_down: Callable[[], object]) -> None:
        """Serve commands in a notebook's session, and its log, until it ends."""
        runtime, name = session.runtime, session.runtime.identity
        info = replace(new_info(runtime.settings.image, {}, Lifecycle()), sandbox_id=name)
        box = self.kernels[name] = Box(info, Origin("", "", {}, 0), session, shut_down=shut_down)
        box.hide(self.hidden)
        session.finished.add_done_callback(lambda _: self.kernels.get(name) is box and self.kernels.pop(name))

    def listen(self) -> None:
        """Let `zeish shell` and the like reach its machines."""

        def targets() -> list[Target]:
            return [box.session.target("sandbox") for box in (*self.boxes.values(), *self.kernels.values())]

        self._listener = self._listener or Listener(self.store.home, targets, partial(local.serve, self))

    async def wake_if_due(self, sandbox_id: str, *, on_request: bool = True) -> None:
        """Wake a sandbox that nobody asked to pause, or, `on_request` to its guest, one whose lifecycle says so."""
        if box := self.boxes.get(sandbox_id):
            if box.info.state != SandboxState.PAUSED or not (on_request and box.info.lifecycle.auto_resume):
                return
            origin, left = box.origin, None
        elif (record := self.paused.get(sandbox_id)) and (
            (on_request and record.info.lifecycle.auto_resume)
            or record.seconds_left is not None
            or (record.woken and self.pauses_on_stop)
        ):
            origin, left = record.origin, record.seconds_left
        else:
            return
        timeout = (origin.timeout and max(origin.timeout, _WOKEN_SECONDS)) if left is None else left
        await self.call(WakeSandbox(sandbox_id=sandbox_id, timeout=timeout))

    def _explained(self, operation: Operation[Any], error: ZeishError) -> ZeishError:
        """A machine that was stopped under an operation is better explained by why it was."""
        ours = translated(error)
        sandbox_id = None if isinstance(operation, ResumeSandbox) else getattr(operation, "sandbox_id", None)
        if ours is not error and sandbox_id:
            try:
                _ = self.box(sandbox_id).live
            except ZeishError as cause:
                return cause
        return ours

    def settings(self, origin: Origin) -> Settings:
        return load(Path(origin.folder), arguments=origin.settings, defaults=SDK_DEFAULTS, warn=log.warning)

    def still_allowed(self, origin: Origin) -> Origin:
        """A paused sandbox's, without what it may no longer have."""
        return origin

    def box(self, sandbox_id: str) -> Box:
        if box := self.boxes.get(sandbox_id) or self.kernels.get(sandbox_id):
            return box
        if self.paused.get(sandbox_id):
            raise paused(sandbox_id)
        ending = self._endings.get(sandbox_id, "is unknown here, or has ended")
        raise SandboxNotFoundException(f"Sandbox {sandbox_id} {ending}", "create another")

    async def room_to_store(self) -> float:
        """How many more bytes its snapshots, templates and volumes may take. With none left, it raises `StoreFull`."""
        return math.inf

    def turn(self, sandbox_id: str) -> asyncio.Lock:
        """Held while a paused sandbox is woken or killed."""
        return self._turns.setdefault(sandbox_id, asyncio.Lock())

    async def start(
        self, sandbox_id: str, origin: Origin, chosen: Settings, node: Node | None, *, boot: bool = False
    ) -> Session:
        """A running session, new or a copy of a pinned node. A failure leaves nothing running."""
        runtime = Runtime(self.store, chosen, Path(origin.folder), None, f"sandbox {sandbox_id}", log.info)
        if node and not node.disk:  # a clone that was kept on a Ray node
            node = await bring_home(runtime, node)
        runtime.identity, runtime.allowance = sandbox_id, self
        branch = (origin.branch.notebook, origin.branch.name) if origin.branch else None
        workspace = mounting.workspace(
            self.volumes, self.last_logs, runtime, origin, branch=branch, is_fork=origin.is_fork
        )
        # An owner's next process may go on from before its last writes, which are no mistake.
        workspace.owner, workspace.start_rewinds = origin.owner, not origin.owner or sandbox_id in self.boxes
        session = Session(
            runtime, magics.Magics(), scope=origin.scope, cures=CURES, workspace=workspace, spares=self.spares
        )
        try:
            await session.start(node, boot=boot)
        except BaseException:
            await to_the_end(session.shutdown())
            raise
        # They would show as the first cell's stderr, where only a wrong result belongs.
        for notice in [notice for notice in runtime.notices if notice != advice.MISCOMPUTES]:
            log.warning("%s", notice)
            runtime.notices.remove(notice)
        self.refill_spares(session)
        return session

    def refill_spares(self, started: Session) -> None:
        def is_busy() -> bool:
            return any(box.session.contexts.running_cells() for box in self.boxes.values())

        if started.template and not self.stopping:
            self.spares.refill(started.template, started.runtime.settings.spares, is_busy)

    def adopt(self, box: Box) -> None:
        """Hold a sandbox with its present session. If its machine dies, the sandbox stays, to be restored."""
        session, info = box.session, box.info
        info.state = SandboxState.RUNNING
        box.describe()
        self.boxes[info.sandbox_id] = box
        self.listen()

        def ended(_: object) -> None:
            if box.session is session and info.state == SandboxState.RUNNING:
                info.state = SandboxState.STOPPED
                box.log.add("state", f"Its machine died. {session.ended}")
                self.tasks.spawn(session.shutdown())

        session.finished.add_done_callback(ended)

    def set_lifetime(self, box: Box, seconds: float) -> None:
        if box.expiry:
            box.expiry.cancel()
        box.info.end_at = datetime.now(UTC) + timedelta(seconds=seconds) if seconds else None
        if seconds:
            self._after(seconds, box, partial(self._expire, box, seconds))

    def _after(self, seconds: float, box: Box, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        loop = asyncio.get_running_loop()
        box.expiry = loop.call_later(seconds, lambda: self.is_out_of_reach or self.tasks.spawn(work()))

    async def _expire(self, box: Box, seconds: float) -> None:
        if box.info.lifecycle.on_timeout == "pause" and box.session.running:
            await self._pause_at_timeout(box, is_first=True)
        elif box.info.lifecycle.on_timeout == "pause" and box.last_pause:
            await self.remove(box)  # its machine has died, and its last pause is all that is left of it
            await self.store.call(self.paused.put, replace(box.last_pause, holder=""))
        else:
            await self.kill(box, f"was killed when its `timeout` of {seconds:g} s ran out")

    async def _pause_at_timeout(self, box: Box, *, is_first: bool = False) -> None:
        """What made the first try fail may last, so a later one interrupts no cell."""
        if not box.session.running:
            return await self._expire(box, _RETRY_SECONDS)
        if is_first or not box.session.contexts.running_cells():
            await self._pause_now(box, box.info.lifecycle.keep_memory)
        if self._holds(box):
            box.info.end_at = datetime.now(UTC) + timedelta(seconds=_RETRY_SECONDS)
            self._after(_RETRY_SECONDS, box, partial(self._pause_at_timeout, box))

    def _holds(self, box: Box) -> bool:
        return self.boxes.get(box.info.sandbox_id) is box

    async def _pause_now(self, box: Box, keep_memory: bool = True) -> None:
        """Running cells are interrupted. Those that ignore that are saved as they are."""
        contexts, sandbox_id = box.session.contexts, box.info.sandbox_id

        def begin(kind: type[PauseSandbox]) -> asyncio.Task[Any]:
            return asyncio.create_task(self.call(kind(sandbox_id=sandbox_id, keep_memory=keep_memory)))

        pausing, interrupted = begin(PauseSandbox), list[Cell]()
        while not pausing.done():
            cells = contexts.running_cells()
            if cells and all(
                one in interrupted and one.in_kernel and not one.serving.locked() for one in cells.values()
            ):
                pausing.cancel()
                await asyncio.wait([pausing])
                await asyncio.wait([pausing := begin(PauseBusy)])
                break
            for name, cell in cells.items():
                if cell not in interrupted:
                    with contextlib.suppress(ZeishError):
                        contexts[name].interrupt()
                        interrupted.append(cell)
            await asyncio.wait([pausing], timeout=patience(_GRACE_SECONDS))
        if error := pausing.exception():
            log.warning("Sandbox %s wasn't paused. %s", sandbox_id, error)
            box.log.add("state", f"It wasn't paused. {error}")

    async def kill(self, box: Box, ending: str) -> bool:
        """End it for good, with the snapshot of its last pause. False if it is no longer held here."""
        async with box.recording:
            if not self._holds(box):
                return False
            self._forget(box, ending)
        await asyncio.shield(self.tasks.spawn(self._destroy(box)))
        return True

    async def _destroy(self, box: Box) -> None:
        self.ending[box.info.sandbox_id] = box
        try:
            await box.log_traffic()
            if box.info.sandbox_id in self.last_logs:
                self.last_logs[box.info.sandbox_id] = box.log.entries
            if box.last_pause:
                await self.store.call(self.paused.remove, box.last_pause)
        finally:
            try:
                await box.session.shutdown()
            finally:
                del self.ending[box.info.sandbox_id]

    async def remove(self, box: Box, ending: str = "") -> None:
        """End its machine. What a pause has saved of it stays."""
        async with box.recording:
            self._forget(box, ending)
        await asyncio.shield(self.tasks.spawn(box.session.shutdown()))

    def _forget(self, box: Box, ending: str) -> None:
        if box.expiry:
            box.expiry.cancel()
        if box.meter.sampling:
            box.meter.sampling.cancel()
        if self._holds(box):
            del self.boxes[box.info.sandbox_id]
        if ending:
            self._endings[box.info.sandbox_id] = ending
            if len(self._endings) > _REMEMBERED:
                self._endings.popitem(last=False)
            box.log.add("state", f"It {ending}.")
            self.last_logs[box.info.sandbox_id] = box.log.entries
            if len(self.last_logs) > _REMEMBERED_LOGS:
                self.last_logs.popitem(last=False)

    async def pause_all(self) -> None:
        running = [box for box in self.boxes.values() if box.session.running]
        for box in running:
            if box.expiry:
                box.expiry.cancel()
        await asyncio.gather(*map(self._pause_now, running))

    async def end_all(self) -> None:
        self.stopping = True
        self.spares.clear()
        if self._listener:
            await self._listener.close()
        for build in self.building.values():
            build.cancel()
        await asyncio.gather(*self.building.values(), return_exceptions=True)
        if self.pauses_on_stop:
            for turn in list(self._turns.values()):
                async with turn:  # one that is waking must be paused too
                    pass
            await self.pause_all()
        for box in list(self.boxes.values()):
            if box.info.state == SandboxState.PAUSED:
                async with box.changing:  # its pause is being written, and needs it held
                    pass
            self.tasks.spawn(self.remove(box, "was killed as its program ended"))
        await self.tasks.wait()

    async def close(self) -> None:
        await self.end_all()
        await self.spares.close()
        self.store.close()
