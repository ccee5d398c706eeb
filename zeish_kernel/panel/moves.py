"""The panel's ways to another state. Each checks that it can go before it stops a running cell."""

from __future__ import annotations

import asyncio

from zeish_kernel.base.fields import Fields
from zeish_kernel.cluster import kept
from zeish_kernel.errors import RequestRefused
from zeish_kernel.kernel.cell import State
from zeish_kernel.kernel.history import Route
from zeish_kernel.kernel.message import Json
from zeish_kernel.kernel.session import Session
from zeish_kernel.kernel.takeover import turn_now
from zeish_kernel.kernel.timeline import FindRoute
from zeish_kernel.magics import rewind
from zeish_kernel.magics.views import steps as words
from zeish_kernel.store.records import Node


class Moves:
    """A request's `stop` and `replay` are the user's consent. Without one that it needs, a move changes nothing,
    and its answer `asks` for it.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._timeline = session.timeline
        self._moving = asyncio.Lock()

    def _ask_to_stop(self, consent: Fields) -> Json | None:
        context = self._session.default
        if consent.flag("stop") or not context.current:
            return None
        if context.current.state is State.FINISHING and not context.has_waiting:
            return None
        return {
            "asks": "stop",
            "text": "The running cell is stopped, and those that wait behind it don't run.",
        }

    def _ask_to_replay(self, route: Route, consent: Fields) -> Json | None:
        if consent.flag("replay") or not route.replay:
            return None
        missing = f"There is no snapshot from {words.state(route.replay[-1])}."
        return {"asks": "replay", "text": f"{missing} A replay {rewind.offer(self._session, route)}."}

    async def back(self, find: FindRoute, consent: Fields) -> Json:
        async with self._moving:
            route = await self._timeline.route(find)
            if question := self._ask_to_replay(route, consent) or self._ask_to_stop(consent):
                return question
            async with turn_now(self._session.default, interrupt=consent.flag("stop")):
                route = await self._timeline.route(find)
                if question := self._ask_to_replay(route, consent):
                    return question
                went = await rewind.go(self._session, route)
        if went.replaying and (why := await went.replaying):
            raise RequestRefused(f"The replay stopped short, as {why}", "Redo returns to before it")
        return {}

    async def redo(self, consent: Fields) -> Json:
        async with self._moving:
            self._timeline.history.redo_target(await self._timeline.kept())
            if question := self._ask_to_stop(consent):
                return question
            async with turn_now(self._session.default, interrupt=consent.flag("stop")):
                await self._timeline.redo()
        return {}

    async def restore(self, node: Node, consent: Fields) -> Json:
        """Takes the node's pin."""
        store = self._session.runtime.store
        node = node if node.disk else await kept.whole(self._session.runtime, node)
        async with store.releasing(node), self._moving:
            if question := self._ask_to_stop(consent):
                return question
            async with turn_now(self._session.default, interrupt=consent.flag("stop")):
                await self._timeline.restore(await store.acquire(store.pin, node.id))
        return {}
