"""All that the command prints goes through here, so no name or key can give the terminal orders or forge a line."""

import json
import os
import sys
from typing import TextIO

from zeish_kernel.base.text import printable


def _write(text: str, stream: TextIO) -> None:
    """If the reader has had enough, as `head` may, the command goes on in silence."""
    try:
        print(text, end="", file=stream, flush=True)
    except BrokenPipeError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def say(*lines: str) -> None:
    _write("\n".join(map(printable, lines)) + "\n", sys.stdout)


def tell(*lines: str) -> None:
    """On the standard error."""
    for line in lines:
        _write(f"{printable(line)}\n", sys.stderr)


def print_json(value: object) -> None:
    _write(f"{json.dumps(value, indent=2)}\n", sys.stdout)
