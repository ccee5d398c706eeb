"""E2B's way to say what a sandbox's timeout does, as our record."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from zeish_kernel.api.exceptions import InvalidArgumentException
from zeish_kernel.api.records import Lifecycle


def record(given: Lifecycle | Mapping[str, Any] | None) -> Any:
    """`on_timeout` may be a word, or a dict with that `action` and `keep_memory` or `mode`."""
    if not isinstance(given, Mapping):
        return given
    fields = {name: value for name, value in given.items() if value is not None}
    if isinstance(action := fields.get("on_timeout"), Mapping):
        fields |= {name: value for name, value in action.items() if value is not None}
        fields["on_timeout"] = fields.pop("action", None)
        if fields.get("mode") in ("full", "filesystem"):
            fields["keep_memory"] = fields.pop("mode") == "full"
    if unknown := fields.keys() - vars(Lifecycle()).keys():
        raise InvalidArgumentException(
            f"The lifecycle option `{min(map(str, unknown))}` can't be honoured here",
            "use `on_timeout`, `auto_resume` and `keep_memory`",
        )
    return fields
