"""Values on their way to a guest, from another or from the SDK. The host never unpickles them."""

from __future__ import annotations

import io
import pickle
import pickletools
import sys
import types
from typing import Any

try:
    from cloudpickle import Pickler
except ImportError:
    from pickle import Pickler

PYTHON = "{}.{}".format(*sys.version_info)
_PROTOCOL = 5
"""Every guest's Python reads it, whichever the writer has."""
_CHECK = """
import pickle, sys
here = "{}.{}".format(*sys.version_info)
if here != python:
    raise pickle.UnpicklingError(
        f"A function or a class that Python {python} defined can't run in Python {here}: use plain data."
    )
"""


class _VersionCheck:
    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_CHECK, {"python": PYTHON})


def _check() -> bytes:
    """The start of a pickle that only this version of Python reads on from, since bytecode would crash another.

    It travels in the pickle because the reader may be from before 0.1.0. It leaves no trace in the memo.
    """
    return pickletools.optimize(pickle.dumps(_VersionCheck(), 2)).removesuffix(pickle.STOP) + pickle.POP


def holds_code(pickled: bytes) -> bool:
    """Whether what `dumps` gave here needs this version of Python."""
    return pickled.startswith(_check())


def definitions(namespace: dict[str, Any]) -> list[Any]:
    """The classes and functions that the notebook has defined."""
    kinds = (type, types.FunctionType)
    found = (value for value in list(namespace.values()) if issubclass(type(value), kinds))
    return [value for value in found if getattr(value, "__module__", None) == "__main__"]


def dumps(value: Any, shared: list[Any] | None = None) -> bytes:
    """`shared` objects, which the reader has too, go by their place, so that `isinstance` holds there."""
    places = {id(item): place for place, item in enumerate(shared or [])}
    has_code = False

    class Noting(Pickler):  # type: ignore[misc]
        def reducer_override(self, item: Any) -> Any:
            nonlocal has_code
            has_code |= type(item) is types.CodeType
            return super().reducer_override(item) if Pickler is not pickle.Pickler else NotImplemented

    class Sharing(Noting):
        def persistent_id(self, item: Any) -> int | None:
            return places.get(id(item))

    file = io.BytesIO()
    (Sharing if places else Noting)(file, protocol=_PROTOCOL).dump(value)
    return _check() + file.getvalue() if has_code else file.getvalue()


def loads(data: bytes, shared: list[Any] | None = None) -> Any:
    class Sharing(pickle.Unpickler):
        def persistent_load(self, place: Any) -> Any:
            return (shared or [])[place]

    return Sharing(io.BytesIO(data)).load()
