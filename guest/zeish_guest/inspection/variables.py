"""Lists the user's variables, each with a checksum of all that it holds."""

from __future__ import annotations

import mmap
import pickle
import re
import reprlib
import sys
import types
import zlib
from typing import Any

MOST = 2000
_HISTORY = re.compile(r"_{1,3}|_i{1,3}|_i?\d+|_[iod]h|_exit_code|__\w+__")
_PLAIN = (bool, int, float, complex, str, bytes, type(None), list, tuple, set, frozenset, dict, range)
# Their objects lead to the whole kernel, and so would differ after any cell.
_MACHINERY = (
    "ipykernel.",
    "IPython.core.interactiveshell",
    "zmq.",
    "comm.",
    "logging",
    "threading",
    "asyncio.",
)


class _Checksum:
    def __init__(self) -> None:
        self.value = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data.raw() if isinstance(data, pickle.PickleBuffer) else data, self.value)


def _is_a(value: Any, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and issubclass(type(value), kind)


def _content(value: Any) -> Any:
    """What stands for a value whose pickle would say too much, too little or nothing. Else None."""
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names, value.co_varnames
    if isinstance(value, (type, types.FunctionType)) and value.__module__ != "__main__":
        return value.__module__, value.__qualname__
    if isinstance(value, types.FunctionType):
        return value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, vars(value)
    if isinstance(value, types.CellType):
        return (value.cell_contents,)
    if isinstance(value, type):
        own = {name: item for name, item in vars(value).items() if not name.startswith("_") or callable(item)}
        return value.__qualname__, value.__bases__, own
    if isinstance(value, (property, classmethod, staticmethod)):
        return (value.fget, value.fset) if isinstance(value, property) else value.__func__
    if _is_a(value, "pandas", "DataFrame"):  # merely reading one may regroup its columns
        return value.columns, value.index, [column.array for _, column in value.items()]
    if _is_a(value, "ipywidgets", "Widget"):
        return value.get_state()
    return None


class _Reader(pickle.Pickler):
    """Walks a value as pickle does. What can't be pickled counts by its identity, which clones share."""

    def __init__(self, checksum: _Checksum) -> None:
        super().__init__(checksum, protocol=5, buffer_callback=checksum.write)
        self.whole = True

    def reducer_override(self, value: Any) -> Any:
        if value is object:
            return NotImplemented
        try:
            if (content := _content(value)) is not None:
                return object, (), content  # as its state, it may lead back to the value
            if type(value).__module__.startswith(_MACHINERY):
                return object, (), id(value)
            if isinstance(value, re.Pattern):
                return NotImplemented
            # It may be far larger than the memory.
            if not isinstance(getattr(value, "_mmap", None), mmap.mmap):
                reduced = value.__reduce_ex__(5)
                return (object, (), reduced) if isinstance(reduced, str) else reduced
        except Exception:
            pass
        self.whole = False
        return object, (), id(value)


def _checksum(value: Any) -> tuple[int, bool]:
    """And whether it covers the whole value."""
    reader = _Reader(checksum := _Checksum())
    try:
        reader.dump(value)
    except Exception:
        return id(value), False
    return checksum.value, reader.whole


def _shape(value: Any) -> str:
    if isinstance(value, (type, types.ModuleType)):
        return ""
    if isinstance(shape := getattr(value, "shape", None), tuple):
        return " × ".join(map(str, shape))
    return (
        str(len(value))
        if isinstance(value, (str, bytes, bytearray, list, tuple, set, frozenset, dict))
        else ""
    )


def _preview(value: Any) -> str:
    """Only of values whose `repr` is short and quick."""
    if type(value) in _PLAIN or _is_a(value, "numpy", "generic") or _is_a(value, "pathlib", "PurePath"):
        return _Repr().repr(value)
    return ""


class _Repr(reprlib.Repr):
    def repr_instance(self, x: Any, level: int) -> str:
        is_short = (
            type(x) in _PLAIN[:7]
            or type(x) is range
            or type(x).__module__.startswith(("pathlib", "datetime"))
        )
        if _is_a(x, "numpy", "generic"):
            return str(x)
        return repr(x[:40] if type(x) is bytes else x) if is_short else f"<{type(x).__name__}>"


def _text(describe: Any, value: Any) -> str:
    try:
        return str(describe(value))[:100].encode(errors="backslashreplace").decode()[:200]
    except Exception:
        return ""


def _describe(value: Any, checksums: bool) -> dict[str, Any]:
    checksum, whole = _checksum(value) if checksums else (0, False)
    texts = {"type": lambda item: type(item).__name__, "shape": _shape, "preview": _preview}
    return {**{name: _text(how, value) for name, how in texts.items()}, "checksum": checksum, "whole": whole}


def answer(shell: Any, args: dict[str, Any]) -> tuple[dict[str, Any], list[bytes]]:
    hidden, missing = shell.user_ns_hidden, object()
    found = [
        (name, value)
        for name, value in list(shell.user_ns.items())
        if isinstance(name, str) and name.isidentifier() and len(name) <= 200
        if not _HISTORY.fullmatch(name) and hidden.get(name, missing) is not value
    ]
    return {
        "variables": {name: _describe(value, args.get("checksums", True)) for name, value in found[:MOST]},
        "more": len(found[MOST:]),
    }, []
