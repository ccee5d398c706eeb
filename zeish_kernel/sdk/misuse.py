"""Says what is wrong when a sandbox's class is used where one of its instances is needed."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from zeish_kernel.api.exceptions import InvalidArgumentException

Kind = TypeVar("Kind", bound=type)
_PARTS = ("commands", "files", "desktop")


def not_created(sandbox: object) -> TypeError:
    return TypeError(f"Start a sandbox with {type(sandbox).__name__}.create().")


def _refusal(kind: type, call: str) -> InvalidArgumentException:
    name = kind.__name__
    cure = f"get one with `box = {name}.create()` or `{name}.connect(sandbox_id)`, and call `box.{call}`"
    if call == "kill":
        cure = f"call `box.kill()`, or give only an id, as in `{name}.kill(sandbox_id)`"
    return InvalidArgumentException(f"`{name}.{call}` needs a sandbox, and was called on the class", cure)


class _Part:
    """What the class has where its instances have `files` and the like."""

    def __init__(self, kind: type, name: str) -> None:
        self._kind, self._name = kind, name

    def __getattr__(self, method: str) -> Callable[..., None]:
        if method.startswith("_"):
            raise AttributeError(method)

        def refuse(*args: object, **options: object) -> None:
            raise _refusal(self._kind, f"{self._name}.{method}")

        return refuse


def _checked(kind: type, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def check(args: tuple[object, ...]) -> None:
        by_id = name == "kill" and len(args) == 1 and isinstance(args[0], str)
        if not (by_id or (args and isinstance(args[0], kind))):
            raise _refusal(kind, name)

    def call(*args: Any, **options: Any) -> Any:
        check(args)
        return method(*args, **options)

    async def call_async(*args: Any, **options: Any) -> Any:
        return await call(*args, **options)

    return functools.wraps(method)(call_async if inspect.iscoroutinefunction(method) else call)


def explains_class_calls(kind: Kind) -> Kind:
    for name, member in list(vars(kind).items()):
        if inspect.isfunction(member) and not name.startswith("_"):
            setattr(kind, name, _checked(kind, name, member))
    for name in _PARTS:
        setattr(kind, name, _Part(kind, name))
    return kind
