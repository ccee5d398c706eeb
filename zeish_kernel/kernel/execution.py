"""What a cell gave, gathered from its messages and held to a size."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass, field

from zeish_kernel.base.fields import Fields, field_of
from zeish_kernel.kernel.message import Json, Message

LIMIT = 64 << 20
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


@dataclass
class Output:
    data: Json
    """A MIME bundle."""
    metadata: Json
    is_value: bool = False
    """It is the last expression's, rather than displayed."""
    display_id: str = ""


@dataclass
class Failure:
    name: str
    value: str
    traceback: str = ""

    @classmethod
    def of(cls, content: Json) -> Failure:
        text = "\n".join(Fields(content).each("traceback", str))
        name, value = str(content.get("ename", "Error")), str(content.get("evalue", ""))
        return cls(name[:200], value[: 1 << 16], _COLOURS.sub("", text[-(1 << 18) :]))


@dataclass
class Room:
    """What the output of some executions may still take."""

    left: int = LIMIT


@dataclass
class Execution:
    stdout: list[str] = field(default_factory=list)
    stderr: list[str] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    error: Failure | None = None
    count: int | None = None
    exited: bool = False
    """It called `exit()`."""
    size: int = 0
    """What it has taken of its room."""
    room: Room = field(default_factory=Room, compare=False)
    _is_cut: bool = False
    _displays: dict[str, list[Output]] = field(default_factory=dict, compare=False)

    def add(self, message: Message) -> None:
        content = message.content
        if message.kind == "stream" and self._fits(sys.getsizeof(text := str(content.get("text", "")))):
            (self.stderr if content.get("name") == "stderr" else self.stdout).append(text)
        elif message.kind in ("display_data", "execute_result", "update_display_data"):
            self._display(message)
        elif message.kind == "execute_reply":
            count = content.get("execution_count")
            self.count = count if isinstance(count, int) else None
            self.exited = message.asks_to_exit
            if content.get("status") == "aborted":
                self.error = Failure("Aborted", "A restore came while this cell waited, so it never ran.")
            elif content.get("status") != "ok":
                self.error = Failure.of(content)

    def _display(self, message: Message) -> None:
        content = message.content
        display_id = str(field_of(content, "transient").get("display_id") or "")
        data, metadata = field_of(content, "data"), field_of(content, "metadata")
        size = message.weight or len(str(content))
        if message.kind == "update_display_data":
            shown = self._displays.get(display_id, [])
            if shown and self._fits(size * len(shown)):  # each is written out in full
                for output in shown:
                    output.data, output.metadata = data, metadata
        elif self._fits(size):
            self.outputs.append(
                output := Output(data, metadata, message.kind == "execute_result", display_id)
            )
            if display_id:
                self._displays.setdefault(display_id, []).append(output)

    def _fits(self, size: int) -> bool:
        size += 100
        if not self._is_cut and size > self.room.left:
            self._is_cut = True
            self.stderr.append(f"[Output past {LIMIT >> 20} MiB is not kept: write it to a file.]\n")
        if not self._is_cut:
            self.size, self.room.left = self.size + size, self.room.left - size
        return not self._is_cut

    @property
    def text(self) -> str | None:
        """The last expression, as plain text."""
        return next((str(out.data.get("text/plain", "")) for out in self.outputs if out.is_value), None)
