"""Keeps an interrupt that comes before a cell's first line for that line. In ipykernel's own code it would get lost."""

from __future__ import annotations

import signal
import threading
from typing import Any

_INTERRUPT = compile("raise KeyboardInterrupt", "<before the cell's first line>", "exec")


def _has_handler(handler: object) -> bool:
    return (
        threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT) is handler
    )


def install(kernel: Any) -> None:
    execute, run_code = kernel.shell_handlers["execute_request"], kernel.shell.run_code
    early: list[int] = []

    def keep(number: int, frame: object) -> None:
        early.append(number)
        if len(early) > 1:  # what precedes the cell is stuck
            raise KeyboardInterrupt

    def execute_keeping(*arguments: Any) -> Any:
        if _has_handler(signal.default_int_handler):  # ipykernel puts its own back afterwards
            early.clear()
            signal.signal(signal.SIGINT, keep)
        return execute(*arguments)

    async def run_unless_interrupted(code: Any, result: Any = None, *, async_: bool = False) -> Any:
        if _has_handler(keep):
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if early and threading.current_thread() is threading.main_thread():
            early.clear()
            code, async_ = _INTERRUPT, False
        return await run_code(code, result, async_=async_)

    signal.signal(signal.SIGURG, lambda *caught: None)  # sandboxd's, after each interrupt
    kernel.shell_handlers["execute_request"], kernel.shell.run_code = execute_keeping, run_unless_interrupted
