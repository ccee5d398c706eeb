"""The items of a `map`, pickled for its clones."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from zeish_kernel.api import operations as ops
from zeish_kernel.api.exceptions import InvalidArgumentException
from zeish_kernel.sdk.handle import Handle

_ASK_VERSION = "'{}.{}'.format(*__import__('sys').version_info)"


async def pickled(handle: Handle, items: Iterable[Any]) -> list[bytes]:
    """It raises before any of them has run if one holds code that the sandbox's Python can't run."""
    from zeish_guest.shell import values

    found = []
    for index, item in enumerate(items):
        try:
            found.append(values.dumps(item))
        except Exception as error:
            raise InvalidArgumentException(
                f"Item {index} can't be pickled ({error})", "pass plain data"
            ) from error
    with_code = [index for index, item in enumerate(found) if values.holds_code(item)]
    if with_code:
        # A clone is asked, as a cell would change the sandbox. If it can't say, each item checks for itself.
        (asked,) = await handle.call(ops.MapCode, code=_ASK_VERSION, items=[values.dumps(None)])
        if asked.text and (theirs := asked.text.strip("'")[:20]) != values.PYTHON:
            raise InvalidArgumentException(
                f"Item {with_code[0]} holds a function or a class from this program's Python {values.PYTHON}, "
                f"which can't run in the sandbox's Python {theirs}",
                "pass plain data, and define the function with `run_code` or in the mapped code",
            )
    return found
