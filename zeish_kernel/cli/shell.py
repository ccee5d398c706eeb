"""`zeish shell`."""

import argparse
import asyncio
import os
import sys

from zeish_guest.wire import SHELL_TAG
from zeish_kernel.api import operations as ops
from zeish_kernel.cli import attached, exec_, target
from zeish_kernel.cli.output import tell
from zeish_kernel.errors import ZeishError

_LOGIN = ["/bin/sh", "-c", 'exec "$(command -v bash || echo sh)" -l']
# What a full-screen program may have left on: its screen, mouse reports, bracketed paste, a hidden cursor, colours.
_PLAIN = b"\x1b[?1047l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1004l\x1b[?2004l\x1b[?25h\x1b[0m"


def configure(parser: argparse.ArgumentParser) -> None:
    target.add(parser)
    parser.add_argument(
        "--reopen", action="store_true", help="offer another shell when a restore or a restart ends it"
    )


async def _one(text: str, source: attached.Input) -> int:
    import termios
    import tty

    async with target.opened(text) as (backend, name):
        (columns, rows), mode = os.get_terminal_size(1), termios.tcgetattr(0)
        size = ops.TerminalSize(rows=rows or 24, cols=columns or 80)
        envs = {"TERM": "xterm-256color"}
        command = ops.RunProcess(sandbox_id=name, argv=_LOGIN, pty=size, envs=envs, tag=SHELL_TAG, timeout=0)
        tty.setraw(0, termios.TCSANOW)
        try:
            return await attached.run(backend, command, source)
        finally:
            if os.isatty(1):  # or it has been closed
                os.write(1, _PLAIN)
                # The terminal's answers to the guest must not reach the user's own shell.
                termios.tcsetattr(0, termios.TCSAFLUSH, mode)


async def _interact(text: str, *, reopen: bool) -> int:
    source = attached.Input()
    while True:
        try:
            if (status := await _one(text, source)) != 128 + 9 or not reopen:
                return status
            tell("", "zeish: The shell was killed, as it is when the kernel restarts.")
        except ZeishError as error:
            tell("", f"zeish: {error}")
            if not reopen:
                return 1
        tell("Press Enter for a new shell in the machine, or Ctrl-D to leave.")
        if not await source.pieces.get():
            return 1


def run(args: argparse.Namespace) -> int:
    if sys.platform == "win32" or not (os.isatty(0) and os.isatty(1)):
        return asyncio.run(exec_.execute(args.target, _LOGIN))
    return asyncio.run(_interact(args.target, reopen=args.reopen))
