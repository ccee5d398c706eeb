"""The magics that go back in time, or look there."""

from __future__ import annotations

import keyword
import re
from typing import Any

from IPython.core.magic import Magics, line_magic, magics_class

from zeish_guest.shell import recovery
from zeish_guest.shell.host import MagicError, request
from zeish_guest.shell.lines import options_of, unreadable, words_of

_MOST_LISTED = 30


def _number(text: str, what: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) < 1 << 31:
        raise MagicError(f"{what} from 1, not {text!r}.")
    return int(text)


@magics_class
class TimeMagics(Magics):
    shell: Any

    @line_magic
    def undo(self, line: str) -> None:
        """Go back to before the last N cells or restores, with their files and processes.

        %undo [N] [--replay]
        %undo --to N [--replay]    to before the cell In [N]

        Where there is no snapshot, --replay takes an earlier one and runs the cells between again.
        """
        usage = "%undo [N], or %undo --to N"
        words, options = options_of(line, usage, "--to", flags=("--replay",))
        if len(words) + ("--to" in options) > 1:
            raise unreadable(line, usage)
        if "--to" in options:
            count = re.sub(r"(?:In)?\[(.*)\]", r"\1", options["--to"])
            where = {"to": _number(count, "--to takes the N of a cell's In [N],")}
        else:
            where = {"steps": _number(words[0] if words else "1", "%undo takes a number of cells")}
        request("undo", replay="--replay" in options, **where)

    @line_magic
    def redo(self, line: str) -> None:
        """Go forward to where the last %undo left. If cells have run since, %undo then returns to them."""
        words_of(line, "%redo", 0)
        request("redo")

    @line_magic
    def resume(self, line: str) -> None:
        """Continue from where this notebook's last kernel ended, with its processes and its undo history."""
        words_of(line, "%resume", 0)
        request("resume")

    @line_magic
    def diff(self, line: str) -> None:
        """Show the variables, files and packages that differ between two snapshots.

        %diff        what the last step changed
        %diff A      from the snapshot A to now
        %diff A B
        """
        older, newer = [*words_of(line, "%diff [A [B]]", 0, 1, 2), None, None][:2]
        request("diff", older=older, newer=newer)

    @line_magic
    def recover(self, line: str) -> None:
        """Bring variables from a snapshot into the present, and change nothing else.

        %recover NAME... [--from SNAPSHOT] [--as NEW]    by default from before the last step
        %recover --all [--from SNAPSHOT]                 by default from where the last Python ended
        """
        usage = "%recover NAME... [--from SNAPSHOT] [--as NEW], or %recover --all [--from SNAPSHOT]"
        words, options = options_of(line, usage, "--from", "--as", flags=("--all",))
        names, new = list(dict.fromkeys(" ".join(words).replace(",", " ").split())), options.get("--as")
        if "--all" in options:
            if names or new:
                raise unreadable(line, usage)
            return self._recover_all(options.get("--from"))
        if not names:
            raise MagicError(f"Something is missing: write {usage}.")
        for name in [*names, *filter(None, [new])]:
            if not name.isidentifier() or keyword.iskeyword(name):
                raise MagicError(f"{name!r} is no variable's name: write {usage}.")
        if new and len(names) > 1:
            raise MagicError("--as renames one variable: recover each in a line of its own.")
        found, source, _ = recovery.recover(self.shell.user_ns, names, options.get("--from"))
        self.shell.user_ns.update({new or name: found[name] for name in names})
        listed = ", ".join(f"{name} ({type(found[name]).__name__})" for name in names)
        print(f"Recovered {listed}{f' as {new}' if new else ''} from {source}")

    def _recover_all(self, snapshot: str | None) -> None:
        found, source, left = recovery.recover(self.shell.user_ns, None, snapshot)
        self.shell.user_ns.update(found)
        listed = ", ".join([*found][:_MOST_LISTED]) + ", …" * (len(found) > _MOST_LISTED)
        print(
            f"Recovered {len(found)} of {len(found) + len(left)} variables from {source}{': ' * bool(found)}{listed}"
        )
        for name, why in left.items():
            print(f"Left behind: {name} ({why})")
