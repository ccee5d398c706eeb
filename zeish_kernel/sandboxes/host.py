"""The sandboxes of one process, and the dispatch of operations to the functions that carry them out."""

from __future__ import annotations

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

from zeish_kernel import magics
from zeish_kernel.api.exceptions import CapacityException, SandboxNotFoundException, translated
from zeish_kernel.api.operations import Listing, Operation, Page
from zeish_kernel.api.records import SandboxState
from zeish_kernel.api.shared_settings import SDK_DEFAULTS
from zeish_kernel.base.home import Home
from zeish_kernel.base.tasks import Tasks, log, to_the_end
from zeish_kernel.cluster.kept import bring_home
from zeish_kernel.errors import ZeishError
from zeish_kernel.kernel.session import Session
from zeish_kernel.machine.choice import check_host
from zeish_kernel.runtime import Runtime
from zeish_kernel.sandboxes.box import CURES, Box, paused
from zeish_kernel.sandboxes.origin import Origin
from zeish_kernel.sandboxes.paused import PausedSandboxes
from zeish_kernel.settings import Settings, load
from zeish_kernel.store.records import Node
from zeish_kernel.store.store import Store

T = TypeVar("T")
Handler = TypeVar("Handler", bound=Callable[..., Any])
_HANDLERS: dict[type[Operation[Any]], Callable[..., Any]] = {}
_REMEMBERED = 1000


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


class Host:
    """Use it from one event loop. As it stands it trusts its caller, as an embedding program expects."""

    trusts_caller = True

    def __init__(self, home: Home, capacity: int | None = None, realm: str = "sandbox") -> None:
        check_host()
        self.realm = realm
        """The start of its scopes' names. It lists no other realm's snapshots or paused sandboxes."""
        self.store = Store(home, lazy=True)
        self.paused = PausedSandboxes(self.store, realm, server=not self.trusts_caller)
        self.boxes: dict[str, Box] = {}
        self.tasks = Tasks()
        self.capacity = capacity
        self.reserved = 0
        """Machines that are starting, or are no sandbox's."""
        self.waking = asyncio.Lock()
        self._endings: OrderedDict[str, str] = OrderedDict()

    @property
    def scopes(self) -> str:
        """A glob of its sandboxes' scopes."""
        return f"{self.realm}-*"

    async def call(self, operation: Operation[T]) -> T:
        try:
            answer: T = await _HANDLERS[type(operation)](self, operation)
        except ZeishError as error:
            raise self._explained(operation, error) from None
        return answer

    async def stream(self, operation: Operation[T]) -> AsyncGenerator[T]:
        try:
            async with contextlib.aclosing(_HANDLERS[type(operation)](self, operation)) as items:
                async for item in items:
                    yield item
        except ZeishError as error:
            raise self._explained(operation, error) from None

    def _explained(self, operation: Operation[Any], error: ZeishError) -> ZeishError:
        """A machine that was stopped under an operation is better explained by why it was."""
        ours = translated(error)
        if ours is not error and (sandbox_id := getattr(operation, "sandbox_id", None)):
            try:
                _ = self.box(sandbox_id).live
            except ZeishError as cause:
                return cause
        return ours

    def settings(self, origin: Origin) -> Settings:
        return load(Path(origin.folder), arguments=origin.settings, defaults=SDK_DEFAULTS, warn=log.warning)

    def box(self, sandbox_id: str) -> Box:
        if box := self.boxes.get(sandbox_id):
            return box
        if self.paused.get(sandbox_id):
            raise paused(sandbox_id)
        ending = self._endings.get(sandbox_id, "is unknown here, or has ended")
        raise SandboxNotFoundException(f"Sandbox {sandbox_id} {ending}", "create another")

    @property
    def machines(self) -> int:
        return self.reserved + sum(box.session.running for box in self.boxes.values())

    @contextlib.contextmanager
    def room_for(self, count: int) -> Iterator[None]:
        if self.capacity is not None and self.machines + count > self.capacity:
            raise CapacityException(
                f"The server is at capacity, with {self.machines} of its {self.capacity} machines in use "
                f"and {count} more asked for",
                "kill or pause a sandbox, or try again later",
            )
        self.reserved += count
        try:
            yield
        finally:
            self.reserved -= count

    async def start(self, sandbox_id: str, origin: Origin, chosen: Settings, node: Node | None) -> Session:
        """A running session, new or a copy of a pinned node. A failure leaves nothing running."""
        runtime = Runtime(self.store, chosen, Path(origin.folder), None, f"sandbox {sandbox_id}", log.info)
        if node and not node.disk:  # a clone that was kept on a Ray node
            node = await bring_home(runtime, node)
        session = Session(runtime, magics.serve, scope=origin.scope, cures=CURES)
        try:
            await session.start(node)
        except BaseException:
            await to_the_end(session.shutdown())
            raise
        while runtime.notices:  # they would show as the first cell's stderr
            log.warning("%s", runtime.notices.pop(0))
        return session

    def adopt(self, box: Box) -> None:
        """Hold a sandbox with its present session. If its machine dies, the sandbox stays, to be restored."""
        session, info = box.session, box.info
        platform = session.machine.platform
        info.cpu_count, info.memory_mb = platform.hardware.vcpus, platform.hardware.memory >> 20
        info.state, info.vmm = SandboxState.RUNNING, platform.vmm.name
        self.boxes[info.sandbox_id] = box

        def ended(_: object) -> None:
            if box.session is session and info.state == SandboxState.RUNNING:
                info.state = SandboxState.STOPPED
                self.tasks.spawn(session.shutdown())

        session.finished.add_done_callback(ended)

    def set_lifetime(self, box: Box, seconds: float) -> None:
        if box.expiry:
            box.expiry.cancel()
        box.info.end_at = datetime.now(UTC) + timedelta(seconds=seconds) if seconds else None
        if seconds:
            ending = f"was killed when its `timeout` of {seconds:g} s ran out"
            box.expiry = asyncio.get_running_loop().call_later(
                seconds, lambda: self.tasks.spawn(self.kill(box, ending))
            )

    async def kill(self, box: Box, ending: str) -> bool:
        """End it for good, with the snapshot of its last pause. False if it is no longer held here."""
        async with box.recording:
            if self.boxes.get(box.info.sandbox_id) is not box:
                return False
            self._forget(box, ending)
        await asyncio.shield(self.tasks.spawn(self._destroy(box)))
        return True

    async def _destroy(self, box: Box) -> None:
        try:
            if box.last_pause:
                await self.store.call(self.paused.remove, box.last_pause)
        finally:
            await box.session.shutdown()

    async def remove(self, box: Box, ending: str = "") -> None:
        """End its machine. What a pause has saved of it stays."""
        async with box.recording:
            self._forget(box, ending)
        await asyncio.shield(self.tasks.spawn(box.session.shutdown()))

    def _forget(self, box: Box, ending: str) -> None:
        if box.expiry:
            box.expiry.cancel()
        if self.boxes.get(box.info.sandbox_id) is box:
            del self.boxes[box.info.sandbox_id]
        if ending:
            self._endings[box.info.sandbox_id] = ending
            if len(self._endings) > _REMEMBERED:
                self._endings.popitem(last=False)

    async def close(self) -> None:
        for box in list(self.boxes.values()):
            self.tasks.spawn(self.remove(box, "was killed as its program ended"))
        await self.tasks.wait()
        self.store.close()
