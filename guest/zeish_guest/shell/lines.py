"""Reading a magic's line."""

from __future__ import annotations

import shlex

from zeish_guest.shell.host import MagicError


def unreadable(line: str, usage: str) -> MagicError:
    return MagicError(f"Can't read {line!r}: write {usage}.")


def words_of(line: str, usage: str, *counts: int) -> list[str]:
    """With `counts` there must be that many, and no option."""
    try:
        words = shlex.split(line, comments=True)
    except ValueError as error:
        raise MagicError(f"Can't read {line!r} ({error}): write {usage}.") from None
    if counts and len(words) not in counts:
        raise unreadable(line, usage) if words else MagicError(f"Something is missing: write {usage}.")
    if counts and any(word.startswith("--") for word in words):
        raise MagicError(f"This magic has no options: write {usage}.")
    return words


def options_of(
    line: str, usage: str, *valued: str, flags: tuple[str, ...] = ()
) -> tuple[list[str], dict[str, str]]:
    """The plain words, and the options' values by name. A flag's is empty."""
    plain, options, words = [], {}, iter(words_of(line, usage))
    for word in words:
        name, _, value = word.partition("=")
        if word in flags:
            options[word] = ""
        elif name in valued and (value := value or next(words, "")) and not value.startswith("--"):
            options[name] = value
        elif word.startswith("--"):
            raise unreadable(line, usage)
        else:
            plain.append(word)
    return plain, options
