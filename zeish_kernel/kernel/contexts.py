"""A session's code contexts, kept in step with whichever machine it has."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable

from zeish_guest.wire import DEFAULT_CONTEXT
from zeish_kernel.base.tasks import Tasks, to_the_end
from zeish_kernel.errors import ContextNotFound, RequestRefused, ZeishError
from zeish_kernel.kernel.cell import Cell, CellHooks
from zeish_kernel.kernel.context import Context
from zeish_kernel.kernel.envs_gate import EnvsGate
from zeish_kernel.kernel.guest import MAX_CONTEXTS, ContextInfo, Guest
from zeish_kernel.kernel.kernel import Kernel, KernelStartFailed, KernelStopped

MakeHooks = Callable[[Callable[[str], None]], CellHooks]
"""Takes the way to show a line in the context's running cell."""
_RESTORED = "The machine was restored while this ran", "send it again"


class _Entry:
    """A context with its record, and the source of its kernels."""

    def __init__(self, owner: Contexts, info: ContextInfo, hooks: MakeHooks, notices: list[str]) -> None:
        self._owner = owner
        self.info = info
        gate = None if info.id == DEFAULT_CONTEXT else owner.envs_gate
        self.context: Context = Context(self, hooks(lambda text: self.context.say(text)), notices, gate)

    async def start(self) -> Kernel:
        try:
            return await self._owner.guest.start_kernel(self.info, self.context.note_lost_kernel)
        except KernelStartFailed as error:
            raise error.with_cure(self._owner.repair) from None

    async def kill(self) -> None:
        await self._owner.guest.stop_kernel(self.info.id)


class Contexts:
    guest: Guest
    """The machine that they are in, from the first `move_to`."""

    def __init__(self, hooks: MakeHooks, notices: list[str], repair: str) -> None:
        """`repair` is the cure for a machine in which no Python starts."""
        self.repair = repair
        self.envs_gate = EnvsGate()
        """For the cells of all but the default context, whose turn a snapshot has anyway."""
        self._hooks = hooks
        self._entries = {DEFAULT_CONTEXT: _Entry(self, ContextInfo(), hooks, notices)}
        self._finishing = Tasks()
        self.default = self._entries[DEFAULT_CONTEXT].context

    def listing(self) -> list[ContextInfo]:
        return [entry.info for entry in self._entries.values()]

    def _entry(self, name: str) -> _Entry:
        if entry := self._entries.get(name):
            return entry
        raise ContextNotFound(f"No context has the id {name[:80]!r}", "list the contexts to see theirs")

    def __getitem__(self, name: str) -> Context:
        return self._entry(name).context

    def _add(self, info: ContextInfo) -> _Entry:
        entry = self._entries[info.id] = _Entry(self, info, self._hooks, [])
        entry.context.open()
        return entry

    def _drop(self, name: str, reason: KernelStopped) -> None:
        if entry := self._entries.pop(name, None):
            entry.context.close(reason)
            entry.context.slot.attach(None, reason)
            self._finishing.spawn(entry.context.finish())

    def move_to(self, guest: Guest) -> None:
        """From now on the contexts are those that this machine woke with. Cells that were running end."""
        self.guest, reason = guest, KernelStopped(*_RESTORED)
        woke_with = {
            DEFAULT_CONTEXT: ContextInfo(language=guest.language),
            **{info.id: info for info in guest.contexts},
        }
        gone = KernelStopped("The machine was restored to before this context", "create it again")
        for name, old in list(self._entries.items()):
            # One that was being removed is back, if the snapshot has it.
            if name not in woke_with or (old.context.closed and name != DEFAULT_CONTEXT):
                self._drop(name, gone)
        for name, info in woke_with.items():
            entry = self._entries.get(name) or self._add(info)
            entry.info = info
            # The others are connected at their first use, so a guest can't make the host hold more by listing them.
            entry.context.move_to(guest.kernel if name == DEFAULT_CONTEXT else None, reason)

    async def create(self, language: str, cwd: str) -> ContextInfo:
        """A new context whose kernel is running. After a failure there is none."""
        if len(self._entries) >= MAX_CONTEXTS:
            raise RequestRefused(f"A machine has at most {MAX_CONTEXTS} contexts", "remove one first")
        entry = self._add(ContextInfo(os.urandom(16).hex(), language, cwd))
        try:
            await entry.context.slot.get(for_cell=True)
        except BaseException:
            with contextlib.suppress(ZeishError):
                await to_the_end(self.remove(entry.info.id))
            raise
        return entry.info

    def add_unstarted(self, name: str, language: str) -> None:
        """Unless there is such a context. Its first cell starts its kernel."""
        if name not in self._entries:
            self._add(ContextInfo(name, language))

    def language_of(self, name: str) -> str:
        return self._entry(name).info.language

    def running_cells(self) -> dict[str, Cell]:
        """By the id of each one's context."""
        return {name: cell for name, entry in self._entries.items() if (cell := entry.context.current)}

    async def restart(self, name: str) -> None:
        """End a context's kernel and all that it started, even in a stuck cell, and start another."""
        context = self[name]
        self.guest.machine.sandboxd.check("kernels.start")
        await context.stop_kernel(KernelStopped("The context was restarted, so its variables are gone."))
        if context.closed:
            raise context.closed
        await context.slot.get(for_cell=True)

    async def remove(self, name: str) -> None:
        guest, reason = self.guest, KernelStopped("The context has been removed", "create another")
        if name == DEFAULT_CONTEXT:
            raise RequestRefused("The default context can't be removed", "restart it to empty it")
        context = self[name]
        context.close(reason)
        try:
            await context.stop_kernel(reason)
        finally:
            if guest is self.guest:
                self._drop(name, reason)
        await guest.stop_kernel(name, remove=True)

    @contextlib.asynccontextmanager
    async def all_between_cells(self) -> AsyncIterator[None]:
        """Wait for every context's running cell, and hold their next ones back."""
        async with contextlib.AsyncExitStack() as stack:
            for entry in reversed(list(self._entries.values())):
                with contextlib.suppress(KernelStopped):  # it was removed meanwhile
                    await stack.enter_async_context(entry.context.between_cells())
            yield

    @contextlib.asynccontextmanager
    async def fit_to_copy(self) -> AsyncIterator[None]:
        """No cell with `envs` runs, and the default context has a kernel if one will start."""
        async with self.envs_gate.closed():
            with contextlib.suppress(ZeishError):
                await self.default.slot.get(for_cell=True)
            yield

    async def stop_kernels(self, reason: KernelStopped) -> None:
        """End every kernel, gently if it will go. Only the default context is left."""
        stops = [entry.context.stop_kernel(reason) for entry in self._entries.values()]
        await asyncio.gather(*stops)
        for name in self._entries.keys() - {DEFAULT_CONTEXT}:
            self._drop(name, reason)

    def close(self, reason: ZeishError) -> None:
        for entry in self._entries.values():
            entry.context.close(reason)

    async def finish(self) -> None:
        """End their tasks, after `close`."""
        await asyncio.gather(*(entry.context.finish() for entry in self._entries.values()))
        await self._finishing.wait()
