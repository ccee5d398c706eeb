"""`zeish run`: a notebook or a script in a machine, with its outputs on the terminal."""

import argparse
import asyncio
import re
import signal
import sys
from pathlib import Path
from typing import Any

import nbformat

from zeish_kernel import magics, settings
from zeish_kernel.base.fields import Fields, field_of
from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import quiet
from zeish_kernel.cli import notebook_file, terminal
from zeish_kernel.cli.output import say, tell
from zeish_kernel.errors import ZeishError
from zeish_kernel.kernel import environment
from zeish_kernel.kernel.cache import Source
from zeish_kernel.kernel.message import Message
from zeish_kernel.kernel.owner import Turn
from zeish_kernel.kernel.session import Session
from zeish_kernel.kernel.steps import Step
from zeish_kernel.machine import choice
from zeish_kernel.reach import Reach
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.store import Store

_COLOUR = r"\x1b\[[0-9;]*m"
# A terminal obeys escape sequences, and some of them write to the clipboard or type into the shell.
_CONTROL = re.compile(rf"({_COLOUR})|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path, help="an .ipynb notebook, or a Python script")
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=Path, help="also save the executed notebook here"
    )
    parser.add_argument("--allow-errors", action="store_true", help="go on after a cell fails")
    parser.add_argument("--cache", action="store_true", help="skip the cells before the first that must run")
    terminal.add_settings(parser)


def run(args: argparse.Namespace) -> int:
    file = args.file.resolve()
    notebook, notices = notebook_file.read(file), list[str]()
    chosen = settings.load(file.parent, arguments=terminal.given_settings(args), warn=notices.append)
    if args.output and not args.output.resolve().parent.is_dir():
        raise ZeishError(f"There is no folder {args.output.parent} for --output", "make it first")
    with Store(Home()) as store:
        project = environment.choose(store.home, file.parent, chosen, notices.append)
        runtime = Runtime(store, chosen, file.parent, file, str(file), notices=notices, project=project)
        passed = asyncio.run(_execute(runtime, notebook, args))
    if args.output:
        notebook_file.write(notebook, args.output)
    return 0 if passed else 1


async def _execute(runtime: Runtime, notebook: Any, args: argparse.Namespace) -> bool:
    session = Session(runtime, magics.Magics())
    reach = Reach(session, signal.SIGINT)
    try:
        with terminal.progress() as runtime.progress:
            await session.start()
        runtime.progress = quiet
        choice.announce_emulation(runtime, session.machine.platform.vmm)
        cells = [cell for cell in notebook.cells if cell.cell_type == "code" and cell.source.strip()]
        skipped = await _skip(session, cells) if args.cache else []
        displays: dict[str, list[Any]] = {}
        for number, cell in enumerate(cells, 1):
            if notebook_file.is_notebook(args.file):
                first, *rest = cell.source.strip().splitlines()
                mark = " (skipped)" * (number <= len(skipped))
                say("", f"── {number}/{len(cells)}{mark}  {first[:90]}{' …' if rest else ''}")
            printer = _Printer(cell, displays)
            if number <= len(skipped):
                if step := skipped[number - 1]:
                    cell.execution_count = step.count
                    for output in (await session.outputs.of(step.id) or {}).get("outputs", ()):
                        if not output["note"]:
                            printer(Message.new(output["kind"], output["content"]))
                continue
            execution = await session.default.run(cell.source, printer)
            cell.execution_count = execution.count
            if execution.exited:
                return number == len(cells)
            if execution.error and not (args.allow_errors or "raises-exception" in _tags(cell)):
                return False
        await session.default.hooks.idle()
        return True
    finally:
        await reach.close()
        await session.shutdown()


def _tags(cell: Any) -> list[str]:
    return Fields(cell.metadata).each("tags", str)


async def _skip(session: Session, cells: list[Any]) -> list[Step | None]:
    if not session.runtime.settings.magics:
        raise ZeishError("--cache needs snapshots", "turn on the `magics` setting")
    session.autosnapshots.for_cache = True
    session.autosnapshots.set_mode("auto")
    skipped = await session.cache.skip(Turn.WAIT, [Source(cell.source, _tags(cell)) for cell in cells])
    tell(skipped.sentence())
    return skipped.steps


def _write(text: str, name: str) -> None:
    stream = sys.stderr if name == "stderr" else sys.stdout
    safe = _CONTROL.sub(lambda match: match[1] if match[1] and stream.isatty() else "", text)
    stream.write(safe.encode(stream.encoding, "replace").decode(stream.encoding))
    stream.flush()


class _Printer:
    """Prints a cell's outputs as they come, and records them in the cell."""

    def __init__(self, cell: Any, displays: dict[str, list[Any]]) -> None:
        """`displays` has the whole notebook's outputs that can be updated, by their id."""
        self._cell = cell
        self._displays = displays

    def __call__(self, message: Message) -> None:
        content = message.content
        display = str(field_of(content, "transient").get("display_id") or "")
        if message.kind == "update_display_data" and display in self._displays:
            for shown in self._displays[display]:
                shown.data = nbformat.from_dict(field_of(content, "data"))
        elif message.kind == "clear_output":
            self._cell.outputs = []
        elif message.kind in ("stream", "error", "display_data", "execute_result"):
            try:
                output = nbformat.v4.output_from_msg({"header": message.header, "content": content})
            except (KeyError, nbformat.ValidationError):
                return _write(f"[A malformed `{message.kind}` output was dropped.]\n", "stderr")
            self._cell.outputs.append(output)
            if display:
                self._displays.setdefault(display, []).append(output)
            self._print(output)

    @staticmethod
    def _print(output: Any) -> None:
        if output.output_type == "stream":
            _write("".join(output.text), output.name)
        elif output.output_type == "error":
            _write("\n".join(output.traceback) + "\n", "stderr")
        else:
            text = "".join(output.data.get("text/plain", ""))
            pictures = [mime for mime in output.data if mime.startswith("image/") or not text]
            _write(f"{text}{f' [{pictures[0]}]' if pictures else ''}\n", "stdout")
