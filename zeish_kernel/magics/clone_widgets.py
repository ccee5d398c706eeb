"""A clone's widgets as lines of text. In the page they would have no kernel behind them."""

from __future__ import annotations

import html
from collections.abc import Iterator

from zeish_kernel.base.fields import field_of
from zeish_kernel.kernel.message import Json
from zeish_kernel.magics.views import markup

_MOST_WIDGETS = 1000
_MOST_CHILDREN = 20
_DEEPEST = 3
_BAR = 20


def _number(value: object, default: float) -> float:
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else default


class CloneWidgets:
    """Enough of them for a progress bar, such as tqdm's."""

    def __init__(self) -> None:
        self._states: dict[str, Json] = {}

    def update(self, content: Json) -> None:
        """Follow a `comm_open` or a `comm_msg`."""
        comm, state = str(content.get("comm_id"))[:255], field_of(field_of(content, "data"), "state")
        if comm not in self._states and len(self._states) >= _MOST_WIDGETS:
            return
        kept = self._states.setdefault(comm, {})
        for name in state.keys() & {"_model_name", "description", "value", "min", "max"}:
            if isinstance(value := state[name], str | int | float):
                kept[name] = value[:500] if isinstance(value, str) else value
        if isinstance(children := state.get("children"), list):
            kept["children"] = [
                str(child)[:300].removeprefix("IPY_MODEL_") for child in children[:_MOST_CHILDREN]
            ]

    def text(self, comm: str) -> str:
        return markup.one_line(" ".join(self._words(comm, 0, set())), 200)

    def _words(self, comm: str, depth: int, seen: set[str]) -> Iterator[str]:
        if comm in seen or depth > _DEEPEST:
            return
        seen.add(comm)
        state = self._states.get(comm, {})
        yield str(state.get("description", ""))
        if "Progress" in str(state.get("_model_name")):
            low, high = _number(state.get("min"), 0), _number(state.get("max"), 100)
            share = (_number(state.get("value"), low) - low) / (high - low) if high > low else 0
            yield ("█" * round(_BAR * min(1, max(0, share)))).ljust(_BAR, "░")
        else:
            yield html.unescape(str(state.get("value", "")))
        for child in state.get("children", []):
            yield from self._words(child, depth + 1, seen)
