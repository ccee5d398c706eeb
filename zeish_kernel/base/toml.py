"""Reads a TOML file that may be a stranger's."""

import re
from pathlib import Path
from typing import Any

from zeish_kernel.base.text import read_text

_DEEPEST = 32
# The parser's time grows with the square of a key's parts.
_DEEP_KEY = re.compile(
    rf"""(?:^|[{{,])[ \t\[]{{0,200}}+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{_DEEPEST}}}""",
    re.M,
)
_TOO_DEEP = f"it nests more than {_DEEPEST} deep"
_TOO_LONG = "it has a number of over 64 bits"


def read(path: Path, largest: int) -> dict[str, Any]:
    """Raises OSError, or ValueError with a clause."""
    import tomllib

    if _DEEP_KEY.search(text := read_text(path, largest)):
        raise ValueError(_TOO_DEEP)
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        raise
    except (RecursionError, ValueError) as error:
        raise ValueError(_TOO_LONG if isinstance(error, ValueError) else _TOO_DEEP) from None
    _check(document, 0)
    return document


def _check(value: object, depth: int) -> None:
    if depth > _DEEPEST:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, int) and value.bit_length() > 64:
        raise ValueError(_TOO_LONG)
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check(item, depth + 1)
