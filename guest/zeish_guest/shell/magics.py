"""The magics. Each checks its line and asks the host, which checks again and does the work."""

from __future__ import annotations

import ast
import itertools
import os
import sys
from typing import Any

from IPython.core.error import InputRejected
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from zeish_guest import paths, wire
from zeish_guest.shell import fork_line, packages, randomness, sweep, values
from zeish_guest.shell.host import MagicError, request
from zeish_guest.shell.lines import options_of, unreadable, words_of
from zeish_guest.shell.time_magics import TimeMagics

MAX_ITEMS = 10_000


def _path(line: str, usage: str) -> str:
    """The whole line is one path, so spaces need no quotes."""
    text = line.strip()
    if not text:
        raise MagicError(f"Something is missing: write {usage}.")
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        text = text[1:-1]
    return paths.resolve(os.path.expanduser(text), os.getcwd(), creating=True)


def _label(item: Any) -> str:
    try:
        text = " ".join(repr(item).split())
    except Exception:
        text = type(item).__name__
    return text if len(text) <= 60 else text[:59] + "…"


@magics_class
class ZeishMagics(Magics):
    shell: Any

    @line_magic
    def snapshot(self, line: str) -> None:
        """Save this machine's memory, processes and disk.

        %snapshot [NAME] [-m TEXT]

        A name that is used again moves, and keeps its earlier targets as NAME~1 to NAME~3.
        """
        usage = "%snapshot [NAME] [-m TEXT]"
        words, message = words_of(line, usage), ""
        if "-m" in words[:-1]:
            at = words.index("-m")
            message = words[at + 1]
            del words[at : at + 2]
        if len(words) > 1 or any(word.startswith("-") for word in words):
            raise MagicError(
                f"Can't read {line!r}: write {usage}, with quotes around a TEXT of several words."
            )
        request("snapshot", name=words[0] if words else None, message=message)

    @line_magic
    def restore(self, line: str) -> None:
        """Rewind this machine to a snapshot. It must end its cell. %undo comes back.

        %restore NAME
        """
        request("restore", name=words_of(line, "%restore NAME", 1)[0])

    @line_magic
    def snapshots(self, line: str) -> None:
        """Draw this notebook's snapshots, or remove one.

        %snapshots
        %snapshots rm NAME
        """
        usage = "%snapshots, or %snapshots rm NAME"
        words = words_of(line, usage, 0, 2)
        if not words:
            request("snapshots")
        elif words[0] == "rm":
            request("remove", name=words[1])
        else:
            raise unreadable(line, usage)

    @line_magic
    def zeish(self, line: str) -> None:
        """One screen of help on this kernel's magics."""
        request("zeish")

    @line_magic
    def secrets(self, line: str) -> None:
        """List the keys that the host holds for this machine, and the hosts that get each."""
        words_of(line, "%secrets", 0)
        request("secrets")

    @line_magic
    def autosnapshot(self, line: str) -> None:
        """Show or set when this kernel takes the snapshots that %undo needs.

        %autosnapshot [auto | idle | every | off]
        """
        words = words_of(line, "%autosnapshot auto, idle, every or off", 0, 1)
        request("autosnapshot", mode=words[0] if words else None)

    @line_magic
    def vm(self, line: str) -> None:
        """Describe this machine, swap it for a fresh one, or keep its packages for the project's later kernels.

        %vm
        %vm reset
        %vm keep
        """
        usage = "%vm, %vm reset or %vm keep"
        words = words_of(line, usage, 0, 1)
        if words == ["keep"]:
            request("keep", **packages.listing())
        elif words in ([], ["reset"]):
            request("reset" if words else "vm")
        else:
            raise unreadable(line, usage)

    @line_magic
    def forward(self, line: str) -> None:
        """Show a link that opens a web server of this machine in your browser, or end that link.

        %forward PORT
        %forward rm PORT
        """
        usage = "%forward PORT, or %forward rm PORT"
        *action, port = words_of(line, usage, 1, 2)
        if action not in ([], ["rm"]) or not port.isdecimal() or not 0 < int(port) < 1 << 16:
            raise MagicError(f"Can't read {line!r}: write {usage}, with a number from 1 to 65535.")
        request("forward", port=int(port), remove=bool(action))

    @line_magic
    def upload(self, line: str) -> None:
        """Copy a file or folder in from the workspace root, even past the workspace's size limit.

        %upload PATH
        """
        request("upload", path=_path(line, "%upload PATH"))

    @line_magic
    def download(self, line: str) -> None:
        """Copy a file or folder of this machine out into zeish-out/.

        %download PATH
        """
        request("download", path=_path(line, "%download PATH"))

    @line_magic
    def changes(self, line: str) -> None:
        """List the changes to the project that are held for you to apply or discard.

        %changes [--diff]
        """
        words, options = options_of(line, "%changes [--diff]", flags=("--diff",))
        if words:
            raise MagicError(
                "A kernel can only list changes: apply or discard them in the panel, or with `zeish changes`."
            )
        request("changes", diff=bool(options))

    @no_var_expand
    @cell_magic
    def fork(self, line: str, cell: str) -> None:
        """Run the cell in copy-on-write clones of this machine, and collect their values.

        %%fork [OPTIONS] [N]
        %%fork [OPTIONS] VAR in EXPR

        --into NAME        the list of results (default: forks)
        --jobs J           at most J clones at once
        --timeout SECONDS  for each clone
        --from SNAPSHOT    clone that snapshot, not this machine
        --keep             keep each clone as a snapshot, named in its result
        --collect GLOB     copy a clone's matching files to the notebook's output folder
        """
        try:
            fork = fork_line.parse(line, self.shell.var_expand)
        except ValueError as error:
            raise MagicError(error) from None
        items = self._items(fork)
        shared = [] if fork.source else values.definitions(self.shell.user_ns)
        ours = sweep.current = sweep.Sweep(items, shared)
        options = {
            name: getattr(fork, name)
            for name in ("into", "jobs", "timeout", "source", "keep", "collect", "on")
        }
        labels = [f"{fork.target}={_label(item)}" if fork.target else "" for item in items]
        pickled = self._pickled(items) if fork.source else []
        with randomness.listed_for_clones():
            answer, pickles = request(
                "fork", *pickled, code=cell, target=fork.target, labels=labels, **options
            )
        sweep.current = sweep.Sweep([], [])
        results = self.shell.user_ns[fork.into] = ours.results(answer["records"], pickles)
        for result, record in zip(results, answer["records"], strict=True):
            if result.error and not record["error"]:
                print(f"[{result.index}] {result.error.value}", file=sys.stderr)
        if answer["interrupted"]:
            stop = KeyboardInterrupt()
            stop._render_traceback_ = lambda: [f"KeyboardInterrupt: what had finished is in `{fork.into}`."]  # type: ignore[attr-defined]
            raise stop

    def _items(self, fork: fork_line.ForkLine) -> list[Any]:
        source = eval(fork.expression, self.shell.user_ns) if fork.target else range(fork.count or 1)
        try:
            iterator = iter(source)
        except TypeError:
            raise MagicError(
                f"`{fork.expression}` gives no items: put a list or a range after `in`."
            ) from None
        items = list(itertools.islice(iterator, MAX_ITEMS + 1))
        if len(items) > MAX_ITEMS:
            raise MagicError(f"One fork takes at most {MAX_ITEMS} items: give each clone a batch.")
        return items

    @staticmethod
    def _pickled(items: list[Any]) -> list[bytes]:
        cure = "pass small, plain values, or fork without --from"
        try:
            pickled = [values.dumps(item) for item in items]
        except Exception as error:
            raise MagicError(
                f"With --from the items must be pickled, and one can't be ({error}): {cure}."
            ) from None
        if sum(map(len, pickled)) > wire.MAX_MESSAGE // 2:
            raise MagicError(f"With --from the items may take {wire.MAX_MESSAGE >> 21} MiB: {cure}.")
        return pickled


class CodeAfterRestore(MagicError, InputRejected):
    pass


class EndsItsCell(ast.NodeTransformer):
    """Refuses a cell that has code after a magic that replaces the machine, before any of it runs."""

    def visit(self, node: ast.AST) -> ast.AST:
        self._check(node, last=True)
        return node

    def _check(self, node: ast.AST, last: bool) -> None:
        for name in ("body", "orelse", "finalbody", "handlers", "cases"):
            block = getattr(node, name, None)
            for statement in block if isinstance(block, list) else []:
                final = last and (statement is block[-1] or name in ("handlers", "cases"))  # type: ignore[index]
                if not final and (magic := self._replacing_magic(statement)):
                    raise CodeAfterRestore(
                        f"{magic} ends its cell, so the code after it would never run: move that to the next cell."
                    )
                if not isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef)):
                    self._check(statement, final)

    @staticmethod
    def _replacing_magic(statement: ast.AST) -> str | None:
        call = getattr(statement, "value", None)
        if not isinstance(call, ast.Call) or getattr(call.func, "attr", "") != "run_line_magic":
            return None
        name, line, *_ = [getattr(argument, "value", None) for argument in call.args] + [None, None]
        if name == "vm" and str(line).split()[:1] == ["reset"]:
            return "%vm reset"
        return f"%{name}" if name in ("restore", "undo", "redo", "resume") else None


def install(shell: Any) -> None:
    shell.register_magics(ZeishMagics, TimeMagics)
    shell.banner2 = "This kernel can undo any cell, with its files and processes: %zeish lists its magics.\n"
    shell.ast_transformers.append(EndsItsCell())
