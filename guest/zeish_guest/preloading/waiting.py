"""The preloaded modules that nothing has imported yet."""

from __future__ import annotations

import contextlib
import copy
import gc
import os
import sys
import threading
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from typing import Any

from zeish_guest.import_hooks import search_behind
from zeish_guest.preloading import copies, effects, inputs, native
from zeish_guest.preloading.effects import Effects


class PreloadError(RuntimeError):
    """No ImportError, which a package would take for a missing extra, and go on without."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(
            f"{name} was preloaded, and can't be loaded again in this Python, though {cause}: "
            "restart the kernel, or set `preload = false` in zeish.toml for good."
        )


@dataclass(eq=False)
class Preloaded:
    name: str
    batch: native.Batch
    modules: dict[str, Any] = field(default_factory=dict)
    """Itself, and whatever else it put in `sys.modules`."""
    imports: set[str] = field(default_factory=set)
    inputs: dict[inputs.Input, object] = field(default_factory=dict)
    effects: Effects = field(default_factory=Effects)
    spec: object = None
    file: str = ""
    mark: object = None
    tree: str = ""
    """The top package's folder, if that was as the image has it."""
    is_compiled: bool = False
    parent: Any = None
    """The package that has it as an attribute."""

    @property
    def package(self) -> str:
        return self.name.partition(".")[0]


_waiting: dict[str, Preloaded] = {}
_handed_over: list[Preloaded] = []
_dropped: list[Preloaded] = []  # freeing them would run their finalizers
_renewed: set[str] = set()
"""The packages whose compiled modules are loaded as copies."""
_refused: dict[str, str] = {}
BOOTSTRAP: Any = sys.modules["_frozen_importlib"]


def has(name: str) -> bool:
    return name in _waiting


def add(records: Sequence[Preloaded], new: Collection[str]) -> None:
    """Take these out of sight, with those that they were handed. `new` has come into `sys.modules` with them."""
    records = [*records, *_handed_over]
    owners = {name: record for record in records for name in record.modules}
    for name in new:
        above = name
        while above and above not in owners:
            above = above.rpartition(".")[0]
        if above:
            owners[above].modules[name] = sys.modules[name]
    for record in records:
        # Pillow imports a plugin only if it isn't registered, and programs count on that import.
        if record.name.endswith("ImagePlugin") and (image := owners.get("PIL.Image")):
            image.imports.add(record.name)
        effects.take_back(record.effects)
        above, _, last = record.name.rpartition(".")
        parent = sys.modules.get(above) or (_waiting[above].modules[above] if above in _waiting else None)
        if getattr(parent, "__dict__", {}).get(last, record) is record.modules[record.name]:
            record.parent = parent
            del vars(parent)[last]
        for name in record.modules:
            sys.modules.pop(name, None)
            _waiting[name] = record
    _handed_over.clear()


@contextlib.contextmanager
def more_to_come() -> Iterator[None]:
    """While more are preloaded. What was handed over before stays, since the kernel itself uses it."""
    _handed_over.clear()
    _finder.checks = False
    try:
        yield
    finally:
        _finder.checks = True


def freeze() -> None:
    """Keep the collector off all that is loaded by now, since its marks would un-share those pages in every clone.

    Nor is it freed at the exit, which would take most of a restart. Registries are, as they may hold a cell's objects.
    """
    modules = [module for name, module in list(sys.modules.items()) if name != "__main__"]
    modules += [record.modules[name] for name, record in _waiting.items()]
    # `vars` would load a lazy module.
    values = (
        value for part in gc.get_referents(*modules) if type(part) is dict for value in list(part.values())
    )
    held = [value for value in values if type(value) not in (dict, list, set)]
    held += [held, _waiting, _dropped]  # a frozen cycle lasts
    gc.collect()
    gc.freeze()


def _with_imports(first: Preloaded) -> list[Preloaded]:
    found, seen = [first], {first}
    for record in found:
        for name in record.imports:
            if (other := _waiting.get(name)) and other not in seen:
                seen.add(other)
                found.append(other)
    return found


def _libraries_in_use() -> set[str]:
    return (
        native.with_libraries(record.file for record in _handed_over if record.is_compiled) | copies.shared()
    )


def _replaced() -> set[str]:
    """The names in whose place a cell has put something else, or which it has deleted or reloaded."""
    waiting = (_waiting[name] for name in sys.modules.keys() & _waiting.keys())
    return {
        record.name
        for record in (*_handed_over, *waiting)
        if (module := sys.modules.get(record.name)) is not record.modules[record.name]
        or (record.spec and type(module) is type(sys) and module.__spec__ is not record.spec)
    }


def _changes(records: list[Preloaded]) -> dict[Preloaded, str]:
    """Those that an import would now give differently, each with the cause."""
    now: dict[inputs.Input, object] = {}
    untouched = {tree: inputs.is_the_images(tree) for tree in {record.tree for record in records} if tree}
    if misconfigured := native.misconfigured():
        in_use = _libraries_in_use()  # a local kernel has read their variables by now, too
        misconfigured = {path: name for path, name in misconfigured.items() if path not in in_use}
    found, replaced = {}, _replaced()
    for record in records:
        if replaced and (names := replaced & {record.name, *record.imports}):
            found[record] = f"the module {min(names)} has been replaced"
        for (kind, name), then in record.inputs.items():
            if (kind, name) not in now:
                now[kind, name] = inputs.READERS[kind](name)
            if now[kind, name] != then or (kind == "module" and not then and sys.modules.get(name)):
                found[record] = f"the {kind} {name}".rstrip() + " has changed"
        if not untouched.get(record.tree) and inputs.mark(record.file) != record.mark:
            found[record] = f"{record.file} has changed"
        if misconfigured and record.is_compiled:
            for path in misconfigured.keys() & native.with_libraries([record.file]):
                found[record] = f"the variable {misconfigured[path]} has changed"
    return found


def _drop(causes: dict[Preloaded, str]) -> None:
    """These, and all that import them. A package's compiled modules go together, as they share types."""
    while causes:
        for record, cause in causes.items():
            _dropped.append(record)
            for name in record.modules:
                del _waiting[name]
            if record.is_compiled and not record.batch.is_usual:
                _refused[record.name] = cause
            elif record.is_compiled and record.package not in _renewed:
                _renewed.add(record.package)
                copies.forget_classes()
        names = {name: cause for record, cause in causes.items() for name in record.modules}
        packages = {record.package: cause for record, cause in causes.items() if record.is_compiled}
        causes = {}
        for record in _waiting.values():
            if lost := record.imports & names.keys():
                causes[record] = names[lost.pop()]
            elif record.is_compiled and record.package in packages:
                causes[record] = packages[record.package]


def would_fail() -> bool:
    """Whether some first import would, as things stand."""
    if any(record.is_compiled and not record.batch.is_usual for record in _waiting.values()):
        with BOOTSTRAP._ImportLockContext():
            _drop(_changes(list(set(_waiting.values()))))
    return bool(_refused)


class _Loader:
    """It answers for the module's own loader too, since `find_spec` shows it."""

    def __init__(self, name: str, module: Any) -> None:
        self._name, self._module, self._spec = name, module, getattr(module, "__spec__", None)

    def spec(self) -> ModuleSpec:
        spec: Any = copy.copy(self._spec or ModuleSpec(self._name, None))
        spec.name, spec.loader = self._name, self
        return spec  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(vars(self).get("_spec"), "loader", None), name)

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._module

    def exec_module(self, module: Any) -> None:
        if self._spec:
            self._spec.loader_state = module.__spec__.loader_state  # LazyLoader's
            module.__loader__ = self._spec.loader
        module.__spec__ = self._spec
        with BOOTSTRAP._ImportLockContext():
            if record := _waiting.get(self._name):
                _hand_over(_with_imports(record))


def _hand_over(records: list[Preloaded]) -> None:
    """With the import lock, so no thread can begin an import. One that has begun gets its module by itself."""
    locks = ((name, reference()) for name, reference in list(BOOTSTRAP._module_locks.items()))
    begun = {name for name, lock in locks if lock and lock.owner != threading.get_ident()} - {records[0].name}
    for record in records:
        if record.parent is not None:
            vars(record.parent)[record.name.rpartition(".")[2]] = record.modules[record.name]
    records = [record for record in records if record.name not in begun]
    for record in records:
        _handed_over.append(record)
        for name, module in record.modules.items():
            sys.modules.setdefault(name, module)
            del _waiting[name]
    effects.apply(record.effects for record in records)
    effects.as_in_a_new_python({record.name for record in records})


class _Finder:
    checks = True

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        """Python holds the import lock."""
        if self.checks and (record := _waiting.get(name)):
            _drop(_changes(_with_imports(record)))
        if (record := _waiting.get(name)) and name == record.name:
            return _Loader(name, record.modules[name]).spec()
        if name in _refused:
            raise PreloadError(name, _refused[name])
        if name.partition(".")[0] in _renewed and (found := search_behind(self, name, path)):
            if isinstance(found.loader, ExtensionFileLoader):
                if not os.access(folder := os.path.dirname(str(found.origin)), os.W_OK):
                    raise PreloadError(name, f"it is out of date, as this user can't write to {folder}")
                copies.load_as_copy(found, _libraries_in_use)
            return found
        return None


def _place(name: str) -> object:
    """Where `import` would find a top-level module."""
    spec = search_behind(_finder, name, None)
    return spec and (spec.origin or list(spec.submodule_search_locations or ()))


_finder = _Finder()


def install() -> None:
    inputs.READERS["module"] = _place
    sys.meta_path.insert(0, _finder)
