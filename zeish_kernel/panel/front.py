"""Takes a notebook client's messages. It answers those that only the host can, and passes on the rest.

The panel sends `zeish_request` on the control channel. No guest ever sees one, so none can forge its reply.
"""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from zeish_kernel.base.tasks import Tasks, as_error
from zeish_kernel.errors import ZeishError
from zeish_kernel.kernel.message import PANEL_REQUEST, Message, refusal
from zeish_kernel.kernel.session import Session
from zeish_kernel.kernel.widget_updates import is_users
from zeish_kernel.magics import completion
from zeish_kernel.panel import held

if TYPE_CHECKING:
    from zeish_kernel.panel.panel import Panel


def _acts_outside_a_step(message: Message) -> bool:
    content = message.content
    if message.kind == "execute_request":
        return bool(content.get("code") and (content.get("silent") or message.header.get("subshell_id")))
    if message.kind == "debug_request":
        return content.get("command") in ("evaluate", "setVariable", "setExpression", "copyToGlobals", "goto")
    return is_users(message)


class Front:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._frontend = session.default.frontend
        self._tasks = Tasks()

    @cached_property
    def _panel(self) -> Panel:
        from zeish_kernel.panel.panel import Panel

        return Panel(self._session)

    def submit(self, channel: str, message: Message) -> None:
        if held.is_asked_for(message):
            self._tasks.spawn(self._serve_held(channel, message))
        elif message.kind == PANEL_REQUEST:
            self._tasks.spawn(self._serve_panel(channel, message))
        elif (
            message.kind == "complete_request"
            and not self._session.default.current  # an idle now would tell the clients that the cell has ended
            and (start := completion.typed(message.content)) is not None
        ):
            self._tasks.spawn(self._complete(message, start))
        else:
            if _acts_outside_a_step(message):
                self._session.cache.disturb()
            self._session.default.submit(channel, message)

    async def _serve_panel(self, channel: str, request: Message) -> None:
        """It has no busy and no idle: an open panel is no activity, and must not keep a kernel from being culled."""
        try:
            content = {"status": "ok", "value": await self._panel.serve(request.content)}
        except Exception as failure:
            content = refusal(as_error(failure))
        await self._frontend.emit(channel, request.reply(content))

    async def _serve_held(self, channel: str, request: Message) -> None:
        await self._frontend.emit(channel, await held.answer(self._session.workspace, request))

    async def _complete(self, request: Message, start: str) -> None:
        try:
            content = await completion.complete(self._session, start, request.content["cursor_pos"])
        except ZeishError as error:
            content = refusal(error)
        await self._frontend.answer("shell", request, content)

    async def close(self) -> None:
        await self._tasks.cancel()
