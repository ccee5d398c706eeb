"""Loads compiled code a second time. A process can't unload it, or run its start twice, but it can load a copy."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import os
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from zeish_guest.preloading import native

_is_copied: dict[str, bool] = {}
"""For each library that a copy rests on. Once that is loaded, the answer stays."""


def shared() -> set[str]:
    """The libraries that copies use as they were preloaded."""
    return {os.path.realpath(path) for path, is_copied in _is_copied.items() if not is_copied}


def forget_classes() -> None:
    """pybind11 would give the old module, or refuse a second class of a name. Without its registry it starts anew."""
    python, pointer = ctypes.pythonapi, ctypes.c_void_p
    interpreter = ctypes.PYFUNCTYPE(pointer)(("PyInterpreterState_Get", python))()
    address = ctypes.PYFUNCTYPE(pointer, pointer)(("PyInterpreterState_GetDict", python))(interpreter)
    state = ctypes.cast(address, ctypes.py_object).value
    for name in [name for name in state if str(name).startswith("__pybind11_")]:
        python.Py_IncRef(ctypes.py_object(state.pop(name)))  # its modules use it to the end


def load_as_copy(spec: ModuleSpec, in_use: Callable[[], set[str]]) -> None:
    """Have an extension module's loader do that. `in_use` gives the libraries that it must share with others."""
    loader: Any = spec.loader
    create = loader.create_module

    def create_module(spec: ModuleSpec) -> Any:
        written: list[str] = []
        other, path = copy.copy(spec), str(spec.origin)
        try:
            other.origin = _write(f"{path}.copy", _patched(path, in_use, written), written)
            module = create(other)
        finally:
            # threadpoolctl looks for a library's file. In a package, one would outlast `pip uninstall`.
            for file in written:
                if file == other.origin or _is_in_a_package(file):
                    os.unlink(file)
        module.__file__ = path
        return module

    loader.create_module = create_module


def _is_in_a_package(library: str) -> bool:
    return os.path.exists(f"{os.path.dirname(library)}/__init__.py")


def _renamed(name: str) -> str:
    """Of the same length, to be patched in place. threadpoolctl knows a library by its name, in any case."""
    return f"LIB{name[3:]}"


def _patched(path: str, in_use: Callable[[], set[str]], written: list[str]) -> bytes:
    """Its code, which then asks for the copy of each library that has one."""
    code = native.read(path)
    for name, library in native.libraries(path).items():
        if os.path.samefile(library, path) or _copy(library, in_use, written):
            code = code.replace(os.fsencode(f"{name}\0"), os.fsencode(f"{_renamed(name)}\0"))
    return code


def _copy(library: str, in_use: Callable[[], set[str]], written: list[str]) -> bool:
    """Write a library's copy if it is out of date, holds a package's own state, or rests on one that has a copy."""
    if library not in _is_copied:
        is_in_use = (real := os.path.realpath(library)) in in_use()
        _is_copied[library] = False
        if is_in_use:
            return False
        below = [_copy(other, in_use, written) for other in native.libraries(library).values()]
        is_outdated = native.is_replaced(real) or real in native.misconfigured()
        if any(below) or is_outdated or (native.is_preloaded(real) and _is_in_a_package(real)):
            folder, name = os.path.split(library)
            _write(f"{folder}/{_renamed(name)}", _patched(library, in_use, written), written)
            _is_copied[library] = True
    return _is_copied[library]


def _write(path: str, code: bytes, written: list[str]) -> str:
    """Beside the original, since that finds its libraries from where it lies."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)  # another kernel may have it mapped
    with open(path, "xb") as file:
        written.append(path)
        file.write(code)
    return path
