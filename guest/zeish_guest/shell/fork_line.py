"""The first line of `%%fork`. Options are expanded; the expression after `in` is Python, untouched."""

from __future__ import annotations

import ast
import keyword
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field

USAGE = (
    "%%fork [--into NAME] [--jobs J] [--timeout SECONDS] [--from SNAPSHOT] [--keep] [--collect GLOB] "
    "[N | VAR in EXPR]"
)
_VALUED = ("into", "jobs", "timeout", "from", "collect", "on")
_WORD = r"""(?:"[^"]*"|'[^']*'|\{[^}]*\}|[^\s"'{])+"""
_OPTION = re.compile(r"(-\S*?)(?:=|\s+|$)")
_LOOP = re.compile(r"([\w\s,()\[\]*]+?)\s+in\b\s*(.*)", re.DOTALL)
_LATE_OPTION = re.compile(rf"\s--({'|'.join(_VALUED)}|keep)\b[^\"')\]]*$")


@dataclass
class ForkLine:
    into: str = "forks"
    jobs: int | None = None
    timeout: float | None = None
    source: str | None = None
    keep: bool = False
    collect: list[str] = field(default_factory=list)
    on: str | None = None
    count: int | None = None
    target: str = ""
    expression: str = ""


def parse(line: str, expand: Callable[[str], str]) -> ForkLine:
    """Raises ValueError with a sentence for the user."""
    fork, rest = ForkLine(), line.strip()
    while rest and not rest.startswith("#"):
        if option := _OPTION.match(rest):
            rest = _option(fork, option[1], rest[option.end() :], expand).strip()
        elif fork.count is None and (loop := _LOOP.fullmatch(rest)):
            fork.target, fork.expression = _target(loop[1]), _expression(loop[2])
            break
        elif fork.count is None and (word := re.match(_WORD, rest)):
            fork.count = _whole(expand(word[0]), "The number of clones")
            rest = rest[word.end() :].strip()
        else:
            raise ValueError(f"Can't read {rest!r}: write {USAGE}.")
    return fork


def _option(fork: ForkLine, flag: str, rest: str, expand: Callable[[str], str]) -> str:
    if flag == "--keep":
        fork.keep = True
        return rest
    name = flag.removeprefix("--")
    if name not in _VALUED:
        raise ValueError(f"%%fork has no option {flag}: write {USAGE}.")
    word = re.match(_WORD, rest)
    if not word or word[0].startswith("--"):
        raise ValueError(f"{flag} needs a value: write {USAGE}.")
    value = expand(word[0])
    if value[:1] in "\"'" and value[-1:] == value[:1]:
        value = value[1:-1]
    if name == "into":
        if not value.isidentifier() or keyword.iskeyword(value):
            raise ValueError(f"--into needs a Python name, such as `runs`, not {value!r}.")
        fork.into = value
    elif name == "jobs":
        fork.jobs = _whole(value, "--jobs")
    elif name == "timeout":
        fork.timeout = _seconds(value)
    elif name == "collect":
        fork.collect.append(value)
    else:
        setattr(fork, "source" if name == "from" else name, value)
    return rest[word.end() :]


def _whole(text: str, what: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{what} must be a whole number from 1, not {text!r}: write {USAGE}.")
    return int(text)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0
    if not 0 < seconds < math.inf:
        raise ValueError(f"--timeout needs a number of seconds above 0, not {text!r}.")
    return seconds


def _target(text: str) -> str:
    try:
        compile(f"{text} = 0", "<fork>", "exec")
    except SyntaxError:
        raise ValueError(
            f"{text!r} can't be bound to an item: write a name, as in `depth in [2, 4]`."
        ) from None
    return text


def _expression(text: str) -> str:
    if late := _LATE_OPTION.search(text):
        raise ValueError(f"--{late[1]} must come before `VAR in EXPR`: write {USAGE}.")
    try:
        ast.parse(text, mode="eval")
    except SyntaxError as error:
        raise ValueError(f"{text!r} is no Python expression ({error.msg}): mend what follows `in`.") from None
    return text
