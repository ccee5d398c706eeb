"""All that the command prints goes through here, so no name or key can give the terminal orders or forge a line."""

import json
import sys

from zeish_kernel.base.text import printable


def say(*lines: str) -> None:
    print(*map(printable, lines), sep="\n", flush=True)


def tell(*lines: str) -> None:
    """On the standard error."""
    for line in lines:
        print(printable(line), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))
