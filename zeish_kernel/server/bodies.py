"""JSON in both directions, at a cost that no client and no guest can make large."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from zeish_kernel.api import records as r
from zeish_kernel.api.exceptions import InvalidArgumentException, SandboxException, TimeoutException
from zeish_kernel.api.operations import adapter
from zeish_kernel.base import weight
from zeish_kernel.kernel.message import Json
from zeish_kernel.server.limits import MAX_JSON, MAX_VALUES

_LONGEST_SENTENCE = 2000
_IN_PARTS = (r.CodeEvent, r.Execution, r.Logs, r.TimedOutCell, r.OutputMessage, r.Result)
_LONGEST_PART = 1 << 18


class TooLarge(SandboxException):
    code, status_code = "too_large", 413

    def __init__(self) -> None:
        super().__init__(f"A request's JSON may take {MAX_JSON >> 20} MiB: send large data as a file.")


def as_object(text: bytes) -> Json:
    if weight.values(text, MAX_VALUES) > MAX_VALUES:
        raise InvalidArgumentException(
            f"A request's JSON may have {MAX_VALUES:,} values", "send large data as a file"
        )
    try:
        if isinstance(value := json.loads(text.decode("utf-8-sig") or "{}"), dict | None):
            return value or {}
        raise ValueError("it is no object")
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentException(
            f"The request can't be read ({error})", "send UTF-8 and JSON"
        ) from None


def short(text: str) -> str:
    """An error may quote a request, but never at length."""
    half = _LONGEST_SENTENCE // 2
    return text if len(text) <= _LONGEST_SENTENCE else f"{text[:half]} ... {text[-half:]}"


def parts(value: Any, kind: Any = None) -> Iterator[bytes]:
    """An answer's JSON. A cell's output comes an item at a time, so that it is never in memory twice."""
    if isinstance(value, _IN_PARTS):
        for number, field in enumerate(fields(value)):
            yield b'%b"%b":' % (b"," if number else b"{", field.name.encode())
            yield from parts(getattr(value, field.name))
        yield b"}"
    elif isinstance(value, str) and len(value) > _LONGEST_PART:
        yield b'"'
        for at in range(0, len(value), _LONGEST_PART):
            yield adapter(str).dump_json(value[at : at + _LONGEST_PART])[1:-1]
        yield b'"'
    elif isinstance(value, list) and value and (isinstance(value[0], str) or is_dataclass(value[0])):
        for number, item in enumerate(value):
            yield b"," if number else b"["
            yield from parts(item)
        yield b"]"
    else:
        kind = kind or type(value)
        yield adapter(kind).dump_json(value)


def error_parts(code: str, error: SandboxException) -> Iterator[bytes]:
    said = {
        "code": code,
        "message": short(str(error)),
        "cause": short(error.cause),
        "cure": short(error.cure),
    }
    yield b'{"error": ' + json.dumps(said).encode()[:-1]
    if isinstance(error, TimeoutException) and error.execution:
        yield b', "cell": '
        yield from parts(r.TimedOutCell(error.execution, error.started))
    yield b"}}\n"
