"""Pickles variables for `%recover`, and gives the pickle out in pieces."""

from __future__ import annotations

import difflib
import io
import pickle
import sys
import types
from typing import Any

try:
    from cloudpickle import Pickler
except ImportError:
    from pickle import Pickler

_PIECE = 8 << 20
_ATTRIBUTES = ("__defaults__", "__kwdefaults__", "__qualname__", "__doc__", "__module__", "__annotations__")
_pickled = b""


def _is_definition(value: Any) -> bool:
    return issubclass(type(value), (type, types.FunctionType)) and value.__module__ == "__main__"


def _dumps(value: Any, namespace: dict[str, Any], places: dict[int, int], python: str) -> bytes:
    class Exporter(Pickler):  # type: ignore[misc]
        def persistent_id(self, item: Any) -> int | None:
            return places.get(id(item))

        def reducer_override(self, item: Any) -> Any:
            if Pickler is pickle.Pickler:
                if _is_definition(item):  # it would go by its name, and come back as today's
                    raise pickle.PicklingError("the notebook's own classes and functions need cloudpickle")
                return NotImplemented
            if type(item) is types.CodeType and python != "{}.{}".format(*sys.version_info):
                raise pickle.PicklingError(f"its code isn't for Python {python}")
            if type(item) is types.FunctionType and item.__globals__ is namespace:
                # cloudpickle would give it a frozen copy of the globals that it uses.
                parts = item.__code__, namespace, item.__name__, None, item.__closure__
                return (
                    types.FunctionType,
                    parts,
                    (vars(item), {name: getattr(item, name) for name in _ATTRIBUTES}),
                )
            return super().reducer_override(item)

    Exporter(file := io.BytesIO(), protocol=5).dump(value)
    return file.getvalue()


def _pickle(namespace: dict[str, Any], names: list[str], shared: list[str], python: str) -> dict[str, Any]:
    """The namespace goes as the persistent id 0, and the `shared` classes and functions as those after it."""
    global _pickled
    for name in names:
        if name not in namespace:
            known = [other for other in namespace if isinstance(other, str) and not other.startswith("_")]
            return {"missing": name, "close": difflib.get_close_matches(name, known)}
    wanted, places = {name: namespace[name] for name in names}, {id(namespace): 0}
    for place, name in enumerate(shared, 1):
        item = namespace.get(name)
        if _is_definition(item) and not any(item is value for value in wanted.values()):
            places[id(item)] = place
    try:
        _pickled = _dumps(wanted, namespace, places, python)
    except Exception:
        for name, value in wanted.items():
            try:
                _dumps(value, namespace, places, python)
            except Exception as error:
                return {"unpicklable": name, "why": str(error)[:300]}
        raise
    return {"size": len(_pickled)}


def answer(shell: Any, args: dict[str, Any]) -> tuple[dict[str, Any], list[bytes]]:
    if "names" in args:
        return _pickle(shell.user_ns, args["names"], args["shared"], args["python"]), []
    return {}, [_pickled[args["at"] : args["at"] + _PIECE]]
