"""What the host can tell from a cell's text alone: whether it is a step, and whether it only travels in time."""

from __future__ import annotations

import re

_MAGIC = re.compile(
    r"\s*%(snapshots?|restore|undo|redo|resume|autosnapshot|vm|forward|diff|changes|secrets|zeish)(\s.*)?"
)
_NUMBER = re.compile(r"[1-9][0-9]{0,5}")


def _lines(code: str) -> list[str]:
    return [line.rstrip() for line in code.splitlines() if line.strip() and not line.lstrip().startswith("#")]


def counts(code: str) -> bool:
    """Whether a cell is a step. One of only snapshot magics isn't."""
    return not all(map(_MAGIC.fullmatch, _lines(code)))


def is_blank(code: str) -> bool:
    return not _lines(code)


def _lone_magic(code: str) -> list[str]:
    """The words of a cell that is one snapshot magic and nothing else."""
    lines = _lines(code)
    return lines[0].split() if len(lines) == 1 and _MAGIC.fullmatch(lines[0]) else []


def host_request(code: str) -> dict[str, object] | None:
    """What the guest would ask of the host for a cell that only saves or moves in time, and so needs no Python."""
    match words := _lone_magic(code):
        case ["%redo"] | ["%resume"] | ["%snapshots"] | ["%secrets"] | ["%zeish"]:
            return {"op": words[0][1:]}
        case ["%undo", *_]:
            return _undo_request(words[1:])
        case ["%snapshot"]:
            return {"op": "snapshot", "message": ""}
        case ["%snapshot" | "%restore" as magic, name] if re.fullmatch(r"\w[\w.~-]*", name):
            return {"op": magic[1:], "name": name, "message": ""}
        case ["%vm", "reset"]:
            return {"op": "reset"}
    return None


def _undo_request(words: list[str]) -> dict[str, object] | None:
    request: dict[str, object] = {"op": "undo", "replay": "--replay" in words}
    match [word for word in words if word != "--replay"]:
        case []:
            return request
        case [steps] if _NUMBER.fullmatch(steps):
            return {**request, "steps": int(steps)}
        case ["--to", count] if _NUMBER.fullmatch(count):
            return {**request, "to": int(count)}
    return None


def ends_with_snapshot(code: str) -> bool:
    return any(line.split()[0] == "%snapshot" and not line[0].isspace() for line in _lines(code)[-1:])
