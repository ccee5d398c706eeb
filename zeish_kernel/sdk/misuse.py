"""Calls on a sandbox's class: those that take an id in a sandbox's place, and a clear error for the rest."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from zeish_kernel.api.exceptions import InvalidArgumentException

Kind = TypeVar("Kind", bound=type)
_PARTS = ("commands", "files", "pty", "desktop")
BY_ID = (
    *(
        "kill",
        "pause",
        "resume",
        "set_timeout",
        "update_network",
        "update_secrets",
        "fork",
        "create_snapshot",
        "list_snapshots",
    ),
    *("get_info", "get_metrics", "get_logs", "is_running"),
)


def not_created(sandbox: object) -> TypeError:
    return TypeError(f"Start a sandbox with {type(sandbox).__name__}.create().")


def _refusal(kind: type, call: str) -> InvalidArgumentException:
    name = kind.__name__
    cure = f"get one with `box = {name}.create()` or `{name}.connect(sandbox_id)`, and call `box.{call}`"
    if call in BY_ID:
        cure = f"call `box.{call}`, or give its id first, as in `{name}.{call}(sandbox_id)`"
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


def _checked(kind: Any, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        if args and isinstance(args[0], kind):
            return method(*args, **options)
        sandbox_id, *rest = args or [options.pop("sandbox_id", "" if name == "list_snapshots" else None)]
        if name not in BY_ID or not isinstance(sandbox_id, str):
            raise _refusal(kind, name)
        box = kind._with_id(sandbox_id, options.pop("api_url", None), options.pop("api_key", None))
        return method(box, *rest, **options)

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
