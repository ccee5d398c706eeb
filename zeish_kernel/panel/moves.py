"""The panel's ways to another state. Each checks that it can go before it stops a running cell."""

from __future__ import annotations

import asyncio

from zeish_kernel.cluster import kept
from zeish_kernel.errors import RequestRefused
from zeish_kernel.kernel.message import Json
from zeish_kernel.kernel.session import Session
from zeish_kernel.kernel.takeover import turn_now
from zeish_kernel.kernel.timeline import FindRoute
from zeish_kernel.magics import rewind
from zeish_kernel.magics.views import steps as words
from zeish_kernel.store.records import Node


class Moves:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._timeline = session.timeline
        self._moving = asyncio.Lock()

    async def back(self, find: FindRoute, may_replay: bool) -> Json:
        """Where it needs a replay and may not, it changes nothing, and returns an `offer`."""
        async with self._moving:
            route = await self._timeline.route(find)
            if may_replay or not route.replay:
                async with turn_now(self._session.default):
                    route = await self._timeline.route(find)
                    went = await rewind.go(self._session, route) if may_replay or not route.replay else None
            else:
                went = None
        if not went:
            missing = f"There is no snapshot from {words.state(route.replay[-1])}."
            return {"offer": f"{missing} A replay {rewind.offer(self._session, route)}."}
        if went.replaying and (why := await went.replaying):
            raise RequestRefused(
                f"The replay stopped short, as {why}",
                "Redo returns to before it",
            )
        return {}

    async def redo(self) -> None:
        async with self._moving:
            self._timeline.history.redo_target(await self._timeline.kept())
            async with turn_now(self._session.default):
                await self._timeline.redo()

    async def restore(self, node: Node) -> Json:
        """Takes the node's pin."""
        store = self._session.runtime.store
        node = node if node.disk else await kept.whole(self._session.runtime, node)
        async with store.releasing(node), self._moving, turn_now(self._session.default):
            await self._timeline.restore(await store.acquire(store.pin, node.id))
        return {}
