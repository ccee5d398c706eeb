"""The panel's ways to another state. Each checks that it can go before it stops a running cell."""

from __future__ import annotations

from zeish_kernel.base.fields import Fields
from zeish_kernel.cluster import kept
from zeish_kernel.errors import ZeishError
from zeish_kernel.kernel.cache import Source
from zeish_kernel.kernel.cell import State
from zeish_kernel.kernel.message import Json
from zeish_kernel.kernel.moves import FindRoute, NeedsReplay
from zeish_kernel.kernel.owner import Turn
from zeish_kernel.kernel.session import Session
from zeish_kernel.magics import undo
from zeish_kernel.magics.views import resuming, steps
from zeish_kernel.store.records import Node

_ASK_TO_STOP = {
    "asks": "stop",
    "text": "The running cell is stopped, and those that wait behind it don't run.",
}


class Moves:
    """A request's `stop` and `replay` are the user's consent. Without one that it needs, a move changes nothing,
    and its answer `asks` for it.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._moves = session.moves

    def _turn(self, consent: Fields) -> Turn | None:
        if consent.flag("stop"):
            return Turn.STOP
        context = self._session.default
        cell = context.current
        return Turn.WAIT if not cell or (cell.state is State.FINISHING and not context.waiting) else None

    async def back(self, find: FindRoute, consent: Fields) -> Json:
        try:
            await self._moves.route(find, may_replay=consent.flag("replay"))
            if not (turn := self._turn(consent)):
                return _ASK_TO_STOP
            went = await self._moves.undo(turn, find, may_replay=consent.flag("replay"))
        except NeedsReplay as error:
            offer = undo.offer(self._session.history, error.route)
            return {"asks": "replay", "text": f"{undo.missing(error.route)}. A replay {offer}."}
        return {
            "done": steps.undone_in_short(went.target, went.undone),
            "caveat": await undo.caveat(self._session, went),
        }

    async def resume(self, consent: Fields) -> Json:
        if not (turn := self._turn(consent)):
            return _ASK_TO_STOP
        return {"caveat": (await self._session.resuming.resume(turn)).caveat}

    async def resume_if_always(self) -> None:
        """A page has come, so a person has. The next cell says how it went."""
        try:
            if resumed := await self._session.resuming.resume_if_always(Turn.WAIT):
                self._session.say(resuming.sentence(resumed))
        except ZeishError as error:
            self._session.say(f"The last kernel's state wasn't resumed. {error}")

    async def skip(self, cells: list[Source], consent: Fields) -> Json:
        if not (turn := self._turn(consent)):
            return _ASK_TO_STOP
        self._session.resuming.decline()
        skipped = await self._session.cache.skip(turn, cells)
        return {"done": skipped.sentence(), "steps": [step and step.id for step in skipped.steps]}

    async def redo(self, consent: Fields) -> Json:
        await self._moves.redo_target()
        if not (turn := self._turn(consent)):
            return _ASK_TO_STOP
        await self._moves.redo(turn)
        return {}

    async def start_from(self, node: Node) -> None:
        """Go to a pinned snapshot of another notebook's, whose writes to the project stay."""
        self._session.resuming.decline()
        await self._moves.adopt(Turn.WAIT, node)

    async def restore(self, node: Node, consent: Fields) -> Json:
        """Takes the node's pin."""
        runtime = self._session.runtime
        async with runtime.store.releasing(await kept.whole(runtime, node)):
            if not (turn := self._turn(consent)):
                return _ASK_TO_STOP
            await self._moves.restore(turn, node.id)
        return {}
