"""A throw-away clone that answers questions about its snapshot."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from importlib import resources

from zeish_kernel.base.deadlines import patience
from zeish_kernel.errors import GuestError, RequestRefused
from zeish_kernel.kernel import origins
from zeish_kernel.kernel.execution import Failure
from zeish_kernel.kernel.guest import ContextInfo, Guest
from zeish_kernel.kernel.kernel import Kernel, ask
from zeish_kernel.kernel.message import Json, silent_request
from zeish_kernel.link import Reply
from zeish_kernel.runtime import Runtime
from zeish_kernel.settings import Settings
from zeish_kernel.store.records import Node
from zeish_kernel.workspace import Workspace

_SECONDS = 300
_LARGEST_ANSWER = 32 << 20
_INSTALL = """
import types
from zeish_guest.shell.agent import Agent

module = types.ModuleType("zeish_inspection")
exec(source, vars(module))
setattr(Agent, f"do_{op}", lambda self, args, blobs: module.answer(self._shell, args))
"""


class Reader:
    def __init__(self, guest: Guest, kernel: Kernel) -> None:
        self._guest = guest
        self._kernel = kernel
        self._installed: set[str] = set()

    async def ask(self, module: str, args: Json | None = None) -> Reply:
        """What a module of `zeish_guest.inspection` answers."""
        op = f"inspect_{module}"
        try:
            async with asyncio.timeout(patience(_SECONDS)):
                if module not in self._installed:
                    await self._install(module, op)
                request = {**(args or {}), "op": op}
                return await self._guest.machine.call(
                    "kernel.ask", request, limit=_LARGEST_ANSWER, seconds=None
                )
        except TimeoutError:
            raise _unreadable(f"it took over {patience(_SECONDS):g} s") from None
        except GuestError as error:
            raise _unreadable(f"{error.kind}: {error.cause[:300]}") from None

    async def _install(self, module: str, op: str) -> None:
        names = {
            "op": op,
            "source": (resources.files("zeish_guest.inspection") / f"{module}.py").read_text("utf-8"),
        }
        request = silent_request(f"__import__('builtins').exec({_INSTALL!r}, {names!r})")
        if (reply := await ask(self._kernel, "shell", request)).content.get("status") != "ok":
            raise _unreadable(Failure.of(reply.content).value[:300])
        self._installed.add(module)


def _unreadable(why: str) -> RequestRefused:
    return RequestRefused(
        f"A clone of the snapshot couldn't be read ({why})", "restore the snapshot to look at it"
    )


@contextlib.asynccontextmanager
async def opened(runtime: Runtime, workspace: Workspace, node: Node) -> AsyncIterator[Reader]:
    """Of a pinned node. The clone has no network, since the snapshot's threads and processes run on in it."""
    if not node.memory:
        raise RequestRefused(
            "That snapshot holds only a disk", f"`zeish snapshots files {node.id[:8]} FOLDER` gives its files"
        )
    offline = Settings(**{**runtime.settings.trait_values(config=True), "network": "none"})
    runtime = replace(runtime, settings=offline, notices=[])
    unchanged = {"reason": "restore"}  # a clone's random generators would be seeded anew
    guest = await origins.load(runtime, workspace, node, "clone", unchanged, role="clone")
    try:
        yield Reader(guest, guest.kernel or await guest.start_kernel(ContextInfo(), lambda lost: None))
    finally:
        await guest.machine.stop()
