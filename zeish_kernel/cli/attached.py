"""A command in a machine, joined to this process's input and output."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from zeish_kernel.api import operations as ops
from zeish_kernel.api.exceptions import SandboxException
from zeish_kernel.base.tasks import Tasks
from zeish_kernel.cli.escapes import Drawing

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if sys.platform != "win32"]


class Input:
    """The standard input, which may be a file, and so is read by a thread."""

    def __init__(self) -> None:
        self.pieces: asyncio.Queue[bytes] = asyncio.Queue(1)
        threading.Thread(target=self._read, args=[asyncio.get_running_loop()], daemon=True).start()

    def _read(self, loop: asyncio.AbstractEventLoop) -> None:
        piece = b"-"
        while piece:
            try:
                piece = os.read(0, 1 << 18)
            except OSError:
                piece = b""
            try:
                asyncio.run_coroutine_threadsafe(self.pieces.put(piece), loop).result()
            except BaseException:  # the loop has ended
                return


def _writer(fd: int) -> Callable[[bytes], None]:
    screen = Drawing() if os.isatty(fd) else bytes

    def write(data: bytes) -> None:
        left = memoryview(screen(data))
        while left:
            left = left[os.write(fd, left) :]

    return write


async def run(backend: ops.Backend, command: ops.RunProcess, source: Input | None) -> int:
    """Returns its status as a shell would. A signal to this process goes to it, and a second ends both."""
    loop, tasks, pid, caught = asyncio.get_running_loop(), Tasks(), 0, list[int]()
    out, errors, main = _writer(1), _writer(2), asyncio.current_task()

    async def tell(kind: Callable[..., ops.Operation[Any]], **arguments: Any) -> None:
        with contextlib.suppress(SandboxException):  # its own stream says what has become of it
            await backend.call(kind(sandbox_id=command.sandbox_id, pid=pid, **arguments))

    async def feed(source: Input) -> None:
        while piece := await source.pieces.get():
            await tell(ops.SendStdin, data=piece, timeout=0)
        await (tell(ops.SignalCommand, signal=1) if command.pty else tell(ops.SendStdin, close=True))

    def pass_on(number: int) -> None:
        caught.append(number)
        if main and caught[1:]:
            main.cancel()
        tasks.spawn(tell(ops.SignalCommand, signal=1 if command.pty else number))

    def resize() -> None:
        columns, rows = os.get_terminal_size(1)
        tasks.spawn(tell(ops.ResizeTerminal, rows=rows or 24, cols=columns or 80))

    try:
        async with contextlib.aclosing(backend.stream(command)) as events:
            async for event in events:
                if event.pid:
                    pid = event.pid
                    for number in _SIGNALS:
                        loop.add_signal_handler(number, pass_on, number)
                    if command.pty:
                        loop.add_signal_handler(signal.SIGWINCH, resize)
                    if source:
                        tasks.spawn(feed(source))
                out(event.stdout or event.pty or b"")
                errors((event.stderr or b"").replace(b"\n", b"\r\n" if command.pty else b"\n"))
                if (code := event.exit_code) is not None:
                    return code & 0xFF if code >= 0 else 128 + min(-code, 127)
        raise SandboxException("The machine has ended, and this command with it.")
    except (OSError, asyncio.CancelledError):  # nobody reads its output any more, or the user insists
        if pid:
            await tell(ops.KillCommand)
        return 128 + (caught[-1] if caught else 13)
    finally:
        for number in _SIGNALS:
            loop.remove_signal_handler(number)
        await tasks.cancel()
