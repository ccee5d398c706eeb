"""Widget messages. The standard widgets pass with their HTML contained; any other shows as a note.

What a field means depends on the widget's model and view, so each comm's are fixed when it is first seen.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

from zeish_kernel.kernel.message import Json, Message
from zeish_kernel.magics.views.markup import one_line
from zeish_provisioner.outputs import bundles, html
from zeish_provisioner.outputs.bundles import fields

_CONTROLS = "@jupyter-widgets/controls"
_MODULES = ("@jupyter-widgets/base", _CONTROLS, "@jupyter-widgets/output")
_IDENTITY = ("_model_module", "_model_name", "_view_module", "_view_name")
_LABEL = {
    **dict(zip(_IDENTITY, (_CONTROLS, "LabelModel", _CONTROLS, "LabelView"), strict=True)),
    **{"_model_module_version": "2.0.0", "_view_module_version": "2.0.0"},
}
_LINKABLE = (
    *("value", "index", "selected_index", "min", "max", "step", "interval", "playing", "repeat", "disabled"),
    *("pressed", "width", "height", "display", "visibility", "button_style", "bar_style", "tooltip"),
)
_MAX_WIDGETS = 500_000
_MAX_NAME = 100


@dataclass(slots=True)
class Widget:
    identity: tuple[str | None, ...]
    is_sure: bool
    """It was seen to open. If not, the page may have another kind under its id, from an earlier kernel or the file."""
    svg: bool = False

    @property
    def standard(self) -> bool:
        model_module, model, view_module, _ = self.identity
        return bool(model) and model_module in _MODULES and view_module in (*_MODULES, None, "")

    def is_a(self, *kinds: str) -> bool:
        """Any view can be put on any model, so either counts."""
        _, model, _, view = self.identity
        return not self.is_sure or any(model == f"{kind}Model" or view == f"{kind}View" for kind in kinds)

    @property
    def shows_html(self) -> bool:
        return self.is_a("HTML", "HTMLMath")

    def note(self) -> Json:
        module = one_line(str(self.identity[0] if self.identity[0] not in _MODULES else self.identity[2]), 40)
        return {
            **_LABEL,
            "value": f"A widget of {module} was dropped, as it brings its own script: {bundles.CURE}.",
        }


class Widgets:
    def __init__(self) -> None:
        # Closed ones stay: the page may keep a model for longer than its comm.
        self._known: dict[str, Widget] = {}

    def screen(self, message: Message) -> list[Message]:
        content = fields(message.content)
        comm, target = content.get("comm_id"), content.get("target_name", "")
        if not isinstance(comm, str) or len(comm) > 255 or not isinstance(target, str):
            return []
        if content.get("target_module"):  # names a script for the page to load
            content["target_module"] = None
        data, buffers = fields(content.get("data")), list(message.buffers)
        opens = message.kind == "comm_open" and target == "jupyter.widget"
        # A comm that a client opened is never seen here, so the others are told by their shape.
        if opens or (data.get("method") in ("update", "echo_update") and "state" in data):
            if not _plain_paths(data):
                return []
            self._learn(comm, fields(data.get("state")), is_sure=opens)
            state = self._state(comm, fields(data.get("state")))
            self._svg_as_url(comm, data, ["value"], buffers)
            content["data"] = {**data, "state": state}
            if comm in self._known and not self._known[comm].standard:
                content["data"]["buffer_paths"], buffers = [], []
        elif data.get("method") == "update_states":
            if not _plain_paths(data):
                return []
            content["data"] = self._all_states(data, buffers)
        return [replace(message, content=content, buffers=buffers)]

    def _all_states(self, data: Json, buffers: list[bytes]) -> Json:
        """What a reloaded page is sent. Each state comes wrapped, with its model's name again."""
        states = {
            comm: fields(entry) for comm, entry in fields(data.get("states")).items() if len(comm) < 256
        }
        for comm in states.keys() - self._known.keys():
            self._learn(comm, fields(states[comm].get("state")), is_sure=False)
        wrapped = {}
        for comm, entry in states.items():
            if comm in self._known:
                state = self._state(comm, fields(entry.get("state")))
                self._svg_as_url(comm, data, [comm, "state", "value"], buffers)
                widget = self._known[comm]
                module, name = widget.identity[:2] if widget.standard else (_CONTROLS, "LabelModel")
                version = state.get("_model_module_version")
                wrapped[comm] = {
                    "model_module": module,
                    "model_name": name,
                    "model_module_version": version,
                    "state": state,
                }
        # One path into a state that was replaced would fail the whole reload.
        kept = [
            (path, buffer)
            for path, buffer in zip(data.get("buffer_paths", []), buffers, strict=False)
            if path[0] in wrapped and self._known[path[0]].standard and path[1:2] == ["state"]
        ]
        buffers[:] = [buffer for _, buffer in kept]
        return {**data, "states": wrapped, "buffer_paths": [path for path, _ in kept]}

    def _learn(self, comm: str, state: Json, *, is_sure: bool) -> None:
        if comm not in self._known and "_model_name" in state and len(self._known) < _MAX_WIDGETS:
            names = (state.get(key) for key in _IDENTITY)
            self._known[comm] = Widget(
                tuple(None if name is None else str(name)[:_MAX_NAME] for name in names), is_sure
            )

    def _state(self, comm: str, state: Json) -> Json:
        widget = self._known.get(comm)
        if widget and not widget.standard:
            return widget.note()
        for number, key in enumerate(_IDENTITY):
            if widget and key in state:
                state[key] = widget.identity[number]
            else:
                state.pop(key, None)
        # A widget that isn't known could be any.
        if "value" in state and (not widget or widget.shows_html):
            value = state["value"]
            # As HTML, anything else would be taken as its text.
            if isinstance(value, str) or "<" in str(value):
                state["value"] = html.contain(value if isinstance(value, str) else "")
        if "outputs" in state:
            state["outputs"] = [bundles.within(output) for output in bundles.objects(state["outputs"])]
        if "description" in state:
            state["description"] = _description(state["description"])
        if "format" in state and (not widget or widget.is_a("Image", "Audio", "Video")):
            state["format"] = _media_format(widget, state["format"])
        for end in ("source", "target"):
            if end in state and not self._linkable(state[end]):
                state[end] = [None, "value"]
        return state

    def _linkable(self, end: Any) -> bool:
        """The page copies a linked field by itself, so a link into HTML would go round this screen."""
        match end:
            case [str(reference), str(field)] if field in _LINKABLE and reference.startswith("IPY_MODEL_"):
                widget = self._known.get(reference.removeprefix("IPY_MODEL_"))
                return bool(widget and not widget.shows_html)
        return False

    def _svg_as_url(self, comm: str, data: Json, path: list[str], buffers: list[bytes]) -> None:
        paths = data.get("buffer_paths", [])[: len(buffers)]
        if comm in self._known and self._known[comm].svg and path in paths:
            at = paths.index(path)
            buffers[at] = bundles.svg_url(buffers[at]).encode()


def _plain_paths(data: Json) -> bool:
    """The page follows these to put buffers in place, and would follow one into its own prototypes."""
    paths = data.get("buffer_paths", [])
    return isinstance(paths, list) and all(
        isinstance(path, list)
        and path
        and all(isinstance(step, str | int) and step not in ("__proto__", "constructor") for step in path)
        for path in paths
    )


def _description(text: Any) -> str:
    """The page sanitizes one that allows HTML, but then puts its formulas back, even inside an attribute."""
    if not isinstance(text, str):
        return ""
    return text.replace('"', "'") if "<" in text and ("$" in text or "\\" in text) else text


def _media_format(widget: Widget | None, name: Any) -> str:
    """It becomes the type of a blob with the page's origin, where an SVG opened in a tab would run."""
    if widget:
        widget.svg = name == "svg+xml"
    return name if isinstance(name, str) and re.fullmatch(r"[\w.-]+", name) else "url"
