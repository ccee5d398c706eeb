"""What a cell gave, gathered from its messages and held to a size."""

from __future__ import annotations

import re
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
class Execution:
    stdout: list[str] = field(default_factory=list)
    stderr: list[str] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    error: Failure | None = None
    count: int | None = None
    exited: bool = False
    """It called `exit()`."""
    size: int = 0
    limit: int = LIMIT

    def add(self, message: Message) -> None:
        content = message.content
        if message.kind == "stream" and self._fits(len(text := str(content.get("text", "")))):
            (self.stderr if content.get("name") == "stderr" else self.stdout).append(text)
        elif message.kind in ("display_data", "execute_result", "update_display_data"):
            display_id = str(field_of(content, "transient").get("display_id") or "")
            data, metadata = field_of(content, "data"), field_of(content, "metadata")
            if not self._fits(len(str(data)) + len(str(metadata)) + len(display_id)):
                return
            if message.kind != "update_display_data":
                self.outputs.append(Output(data, metadata, message.kind == "execute_result", display_id))
            elif display_id:
                for output in self.outputs:
                    if output.display_id == display_id:
                        output.data, output.metadata = data, metadata
        elif message.kind == "execute_reply":
            count = content.get("execution_count")
            self.count = count if isinstance(count, int) else None
            self.exited = message.asks_to_exit
            if content.get("status") == "aborted":
                self.error = Failure("Aborted", "A restore came while this cell waited, so it never ran.")
            elif content.get("status") != "ok":
                self.error = Failure.of(content)

    def _fits(self, size: int) -> bool:
        if self.size <= self.limit < self.size + size + 100:
            self.stderr.append(f"[Output past {self.limit >> 20} MiB is not kept: write it to a file.]\n")
        self.size += size + 100
        return self.size <= self.limit

    @property
    def text(self) -> str | None:
        """The last expression, as plain text."""
        return next((str(out.data.get("text/plain", "")) for out in self.outputs if out.is_value), None)
