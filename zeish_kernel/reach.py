"""Lets the user's other processes reach a notebook's session. What serves them is loaded at their first request."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING

from zeish_kernel.base.control import Json, Listener
from zeish_kernel.kernel.session import Session

if TYPE_CHECKING:
    from zeish_kernel.sandboxes import Host


class Reach:
    def __init__(self, session: Session, ending: signal.Signals) -> None:
        """`ending` is what has this process shut the session down."""
        self._session, self._ending = session, ending
        self._host: Host | None = None
        self._listener = Listener(session.runtime.home, lambda: [session.target("kernel")], self._serve)

    async def _serve(self, request: Json) -> AsyncGenerator[bytes]:
        from zeish_kernel.api import local
        from zeish_kernel.sandboxes import Host

        if not self._host:
            self._host = Host(self._session.runtime.store)
            self._host.attend(self._session, lambda: os.kill(os.getpid(), self._ending))
        async with contextlib.aclosing(local.serve(self._host, request)) as lines:
            async for line in lines:
                yield line

    async def close(self) -> None:
        await self._listener.close()
