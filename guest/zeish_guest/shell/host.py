"""A magic's request to the host."""

from __future__ import annotations

import functools
import signal
import sys
import threading
from typing import Any

from IPython.display import publish_display_data

from zeish_guest import local, wire


class MagicError(Exception):
    """A magic was misused or refused. It fails the cell with its one sentence, and no traceback."""

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]


class CellEnded(BaseException):
    """Unwinds the cell in which a copy of the machine woke. The host drops what that cell still says."""

    def _render_traceback_(self) -> list[str]:
        return []


_context = wire.DEFAULT_CONTEXT


def install(shell: Any, context: str) -> None:
    """Keep `CellEnded` from being shown, which would cost every wake time, and `%debug` the last real error."""
    global _context
    _context = context

    @functools.wraps(shell.showtraceback)
    def show_real(*arguments: Any, **options: Any) -> None:
        if sys.exc_info()[0] is not CellEnded:
            type(shell).showtraceback(shell, *arguments, **options)

    shell.showtraceback = show_real


def request(op: str, *blobs: bytes, **args: Any) -> local.Message:
    """Ask, and show what the host gives to show. In a copy of this machine it raises `CellEnded`."""
    if threading.current_thread() is not threading.main_thread():
        raise MagicError("This magic works only on the kernel's main thread: run it in a cell of its own.")
    if _context != wire.DEFAULT_CONTEXT:
        raise MagicError("This magic works only in the default context: run it with no `context`.")
    sys.stdout.flush()
    sys.stderr.flush()
    # Leaving early would let the cell run on while the host saves it, so an interrupt waits for the answer.
    interrupts: list[object] = []
    handler = signal.signal(signal.SIGINT, lambda *caught: interrupts.append(caught))
    try:
        answer, returned = local.call(local.MAGICS, {"op": op, **args}, *blobs)
    finally:
        signal.signal(signal.SIGINT, handler)
    if answer.get("copy"):
        raise CellEnded
    if "show" in answer:
        publish_display_data(answer["show"])
    if interrupts:
        raise KeyboardInterrupt
    if "error" in answer:
        raise type(answer["kind"], (MagicError,), {})(answer["error"])
    return answer, returned
