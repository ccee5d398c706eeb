"""Imports modules ahead of their user, and notes for each what it imported and what it read."""

from __future__ import annotations

import builtins
import contextlib
import io
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any

from zeish_guest import local
from zeish_guest.preloading import effects, inputs, native, waiting
from zeish_guest.preloading.waiting import BOOTSTRAP, Preloaded

_ENVIRON: Any = type(os.environ)
_NOT_FILES = ("/proc/", "/sys/", "/dev/")


class _Spy:
    """No function, which would become a method in a class that keeps it. It goes on working after the recording."""

    def __init__(self, function: Callable[..., Any], note: Callable[..., None]) -> None:
        self.__wrapped__, self._note = function, note

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        self._note(*arguments[:1])
        return self.__wrapped__(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)


class _Recorder:
    def __init__(self, batch: native.Batch) -> None:
        self.records: dict[str, Preloaded] = {}
        self._batch = batch
        self._thread = threading.get_ident()
        self._running: list[Preloaded] = []
        self._effects = effects.Watch()

    def note(self, kind: str, name: object = "") -> None:
        is_ours = self._running and threading.get_ident() == self._thread
        if (
            is_ours
            and isinstance(name, (str, bytes, os.PathLike))
            and not os.fsdecode(name).startswith(_NOT_FILES)
        ):
            self._running[-1].inputs[kind, os.fsdecode(name)] = None

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> None:
        if path is None:
            self.note("module", name)

    def find_distributions(self, context: Any = None) -> tuple[()]:
        asking = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "entry_points")
        if (frame := next(asking, None)) and (group := frame.f_locals.get("params", {}).get("group")):
            self.note("plugins of", group)
        else:
            self.note("installation of", getattr(context, "name", None) or "")
        return ()

    def _note_listing(self, folder: object = ".") -> None:
        """Not the one behind `find_distributions`, or any install would count."""
        if not str(folder).endswith(local.IMPORT_MARK):
            self.note("folder", folder)

    def _note_working_folder(self) -> None:
        """Not for `inspect`, which only makes the names of code's files whole."""
        if self._running and sys._getframe(3).f_globals.get("__name__") != "inspect":
            self.note("working folder")

    def _find_and_load(self, load: Callable[..., Any], name: str, *arguments: Any) -> Any:
        if threading.get_ident() != self._thread:
            return load(name, *arguments)
        if self._running:
            self._running[-1].imports.add(name)
        if name in sys.modules or waiting.has(name):
            return load(name, *arguments)
        record = self.records.setdefault(
            name, Preloaded(name, self._batch, imports={name.rpartition(".")[0]})
        )
        self._effects.credit(self._running[-1].effects if self._running else None)
        self._running.append(record)
        try:
            return load(name, *arguments)
        except BaseException:
            # So that its importer minds why.
            if (failed := self.records.pop(name, None)) and self._running[1:]:
                self._running[-2].inputs.update(failed.inputs)
                self._running[-2].imports.update(failed.imports)
            raise
        finally:
            self._effects.credit(self._running.pop().effects)

    def _import(self, load: Callable[..., Any], name: str, *arguments: Any, **options: Any) -> Any:
        module = load(name, *arguments, **options)
        if self._running and threading.get_ident() == self._thread:
            listed = arguments[2] if arguments[2:] else options.get("fromlist")
            name = getattr(module, "__name__", name) if listed else name
            self._running[-1].imports.update([name, *(f"{name}.{each}" for each in listed or ())])
        return module

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def spy(owner: Any, name: str) -> tuple[Any, str, Any]:
            return owner, name, _Spy(getattr(owner, name), lambda path=None: self.note("file", path))

        def get(environ: Any, name: str) -> Any:
            self.note("variable", name)
            return get_variable(environ, name)

        def each(environ: Any) -> Any:
            for frame, _ in traceback.walk_stack(sys._getframe(1)):
                if frame.f_globals.get("__name__", "").partition(".")[0] not in sys.stdlib_module_names:
                    self.note("variables of", frame.f_code.co_filename)
                if frame.f_code.co_name == "<module>":
                    break
            return each_variable(environ)

        get_variable, each_variable = _ENVIRON.__getitem__, _ENVIRON.__iter__
        find_and_load, import_ = BOOTSTRAP._find_and_load, builtins.__import__
        patches = [
            *(spy(owner, name) for owner, name in ((builtins, "open"), (io, "open"), (os, "open"))),
            *(spy(os, name) for name in ("stat", "lstat", "access")),
            *((os, name, _Spy(getattr(os, name), self._note_listing)) for name in ("listdir", "scandir")),
            (os, "getcwd", _Spy(os.getcwd, self._note_working_folder)),
            (_ENVIRON, "__getitem__", get),
            (_ENVIRON, "__iter__", each),
            (BOOTSTRAP, "_find_and_load", lambda *words: self._find_and_load(find_and_load, *words)),
            (builtins, "__import__", lambda *words, **more: self._import(import_, *words, **more)),
        ]
        with contextlib.ExitStack() as undo:
            for owner, name, spying in patches:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, spying)
            sys.meta_path.insert(0, self)
            undo.callback(sys.meta_path.remove, self)
            yield


def _complete(record: Preloaded, values: dict[inputs.Input, object]) -> None:
    module = record.modules[record.name] = sys.modules[record.name]
    members = vars(module) if type(module) is type(sys) else {}
    record.file = members.get("__file__") or ""
    record.spec = members.get("__spec__")
    record.mark = inputs.mark(record.file)
    record.is_compiled = record.file.endswith(tuple(EXTENSION_SUFFIXES))
    if record.is_compiled:  # its imports pass no hook
        for value in list(members.values()):
            with contextlib.suppress(Exception):
                record.imports.add(str(value.__name__ if type(value) is type(sys) else value.__module__))
    top = vars(sys.modules[record.package])
    tree = next(iter(top.get("__path__") or ()), None) or top.get("__file__") or ""
    if (key := ("tree", tree)) not in values:
        values[key] = inputs.is_the_images(tree)
    record.tree = tree if values[key] and record.file.startswith(tree) else ""
    if record.name in effects.KEEP_THE_FOLDER:
        record.inputs.pop(("working folder", ""), None)
    for kind, name in record.inputs:
        if (kind, name) not in values:
            values[kind, name] = inputs.READERS[kind](name)
        record.inputs[kind, name] = values[kind, name]


def run(code: str, *, is_usual: bool = False) -> None:
    """Run code for the sake of its imports, which then wait. Those that came before an error do too."""
    batch, before, mapped = native.Batch(is_usual), set(sys.modules), native.mapped()
    recorder, variables = _Recorder(batch), set(os.environ)
    try:
        with waiting.more_to_come(), recorder.watching():
            exec(code, {})
    finally:
        inputs.set_by_imports.update({name: os.environ[name] for name in os.environ.keys() - variables})
        batch.close(mapped)
        records = {
            name: record
            for name, record in recorder.records.items()
            if {name, record.package} <= sys.modules.keys()
        }
        values: dict[inputs.Input, object] = {}
        for record in records.values():
            _complete(record, values)
        waiting.add(list(records.values()), sys.modules.keys() - before)
