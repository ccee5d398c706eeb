"""Values on their way between guests. To the host they are opaque bytes."""

from __future__ import annotations

import io
import pickle
import types
from typing import Any

try:
    from cloudpickle import Pickler
except ImportError:
    from pickle import Pickler


def definitions(namespace: dict[str, Any]) -> list[Any]:
    """The classes and functions that the notebook has defined."""
    kinds = (type, types.FunctionType)
    found = (value for value in list(namespace.values()) if issubclass(type(value), kinds))
    return [value for value in found if getattr(value, "__module__", None) == "__main__"]


def dumps(value: Any, shared: list[Any] | None = None) -> bytes:
    """`shared` objects, which the reader has too, go by their place, so that `isinstance` holds there."""
    places = {id(item): place for place, item in enumerate(shared or [])}

    class Sharing(Pickler):  # type: ignore[misc]
        def persistent_id(self, item: Any) -> int | None:
            return places.get(id(item))

    file = io.BytesIO()
    (Sharing if places else Pickler)(file, protocol=pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def loads(data: bytes, shared: list[Any] | None = None) -> Any:
    class Sharing(pickle.Unpickler):
        def persistent_load(self, place: Any) -> Any:
            return (shared or [])[place]

    return Sharing(io.BytesIO(data)).load()
