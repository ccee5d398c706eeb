"""Pickles variables for `%recover`. The pickle leaves as it is made, since this machine may be nearly full."""

from __future__ import annotations

import difflib
import pickle
import queue
import re
import sys
import threading
import types
from typing import Any

try:
    from cloudpickle import Pickler
except ImportError:
    from pickle import Pickler

_PIECE = 8 << 20
_ATTRIBUTES = ("__defaults__", "__kwdefaults__", "__qualname__", "__doc__", "__module__", "__annotations__")
_HISTORY = re.compile(r"_{1,3}|_i{1,3}|_i?\d+|_[iod]h|_exit_code|__\w+__")
_pieces: queue.Queue[bytes | BaseException] = queue.Queue(1)
_places: dict[int, int] = {}


class _Name(str):
    """It goes as a persistent id, so that the reader knows at which variable it has failed."""


class _Sink:
    def __init__(self) -> None:
        self.size = 0
        self.modules: set[str] = set()

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes


class _Sender(_Sink):
    def __init__(self) -> None:
        super().__init__()
        self.held = bytearray()

    def write(self, data: Any) -> None:
        whole = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        for at in range(0, len(whole), _PIECE):
            self.held += whole[at : at + _PIECE]
            if len(self.held) >= _PIECE:
                _pieces.put(bytes(self.held))
                self.held.clear()


def _is_definition(value: Any) -> bool:
    return issubclass(type(value), (type, types.FunctionType)) and value.__module__ == "__main__"


def _module_of(item: Any) -> object:
    if isinstance(item, types.ModuleType):
        return item.__name__ if item.__name__ in sys.modules else None
    return (
        item.__module__ if isinstance(item, (type, types.FunctionType, types.BuiltinFunctionType)) else None
    )


def _dump(value: Any, sink: _Sink, namespace: dict[str, Any], python: str) -> _Sink:
    class Exporter(Pickler):  # type: ignore[misc]
        def persistent_id(self, item: Any) -> int | str | None:
            return str(item) if type(item) is _Name else _places.get(id(item))

        def reducer_override(self, item: Any) -> Any:
            if isinstance(module := _module_of(item), str) and module in sys.modules:
                sink.modules.add(module.partition(".")[0])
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

    Exporter(sink, protocol=5).dump(value)
    return sink


def _survey(shell: Any, args: dict[str, Any]) -> dict[str, Any]:
    """Each variable's size and the modules that it needs, or else why it can't be pickled.

    The namespace goes as the persistent id 0, and the `shared` classes and functions as those after it.
    """
    namespace, names, hidden = shell.user_ns, args["names"], shell.user_ns_hidden
    known = [
        name
        for name, value in list(namespace.items())
        if isinstance(name, str) and name.isidentifier() and len(name) <= 200
        if not _HISTORY.fullmatch(name) and (name not in hidden or hidden[name] is not value)
    ]
    for name in names:
        if name not in namespace:
            return {"missing": name, "close": difflib.get_close_matches(name, known)}
    wanted = {name: namespace[name] for name in names or known}
    _places[id(namespace)] = 0
    for place, name in enumerate(args["shared"], 1):
        item = namespace.get(name)
        if _is_definition(item) and not any(item is value for value in wanted.values()):
            _places[id(item)] = place
    found: dict[str, Any] = {}
    for name, value in wanted.items():
        try:
            sink = _dump(value, _Sink(), namespace, args["python"])
            found[name] = {"size": sink.size, "modules": sorted(sink.modules)}
        except Exception as error:
            found[name] = {"why": str(error)[:300] or type(error).__name__}
    return {"variables": found}


def _send(namespace: dict[str, Any], args: dict[str, Any]) -> None:
    try:
        key, sender = _Name if args["marked"] else str, _Sender()
        _dump({key(name): namespace[name] for name in args["send"]}, sender, namespace, args["python"])
        _pieces.put(bytes(sender.held))
        _pieces.put(b"")
    except BaseException as error:
        _pieces.put(error)


def answer(shell: Any, args: dict[str, Any]) -> tuple[dict[str, Any], list[bytes]]:
    """After the survey, `send` begins the pickle. Each call from then on gives a piece, and at last an empty one."""
    if "names" in args:
        return _survey(shell, args), []
    if "send" in args:
        threading.Thread(target=_send, args=(shell.user_ns, args), daemon=True).start()
    if isinstance(piece := _pieces.get(), BaseException):
        raise piece
    return {}, [piece]
