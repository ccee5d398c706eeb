"""What the SDK returns. The HTTP API's answers are these same records, as JSON."""

from __future__ import annotations

import json as jsonlib
from dataclasses import asdict, dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any, Literal

from pydantic import ConfigDict

from zeish_guest.wire import CHART_FORM, DATA_FORM, VALUE_FORM

_MEDIA = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "text/latex": "latex",
    "application/javascript": "javascript",
}


class _AsJson:
    def to_json(self: Any) -> str:
        return jsonlib.dumps(asdict(self))


@dataclass
class OutputMessage:
    line: str
    timestamp: int
    """Nanoseconds since 1970."""
    error: bool = False

    def __str__(self) -> str:
        return self.line


@dataclass
class ExecutionError(_AsJson):
    name: str
    value: str
    traceback: str


class Chart(dict[str, Any]):
    """What a figure plots, in E2B's form. Its keys are attributes too, as are those of its `elements`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        if name == "elements" and isinstance(self[name], list):
            return [Chart(item) if isinstance(item, dict) else item for item in self[name]]
        return self[name]

    def to_dict(self) -> dict[str, Any]:
        return dict(self)


@dataclass(repr=False)
class Result:
    """One rich output. `png`, `jpeg` and `pdf` are base64. All of it is the guest's word."""

    text: str | None = None
    html: str | None = None
    markdown: str | None = None
    svg: str | None = None
    png: str | None = None
    jpeg: str | None = None
    pdf: str | None = None
    latex: str | None = None
    json: Any = None
    javascript: str | None = None
    data: dict[str, Any] | None = None
    """A DataFrame's columns, by name."""
    is_main_result: bool = False
    extra: dict[str, Any] | None = None
    """The other media types of the output."""
    chart_data: dict[str, Any] | None = None

    @property
    def chart(self) -> Chart | None:
        """What a matplotlib figure plots."""
        return Chart(self.chart_data) if self.chart_data else None

    @classmethod
    def of(cls, bundle: dict[str, Any], is_main_result: bool) -> Result:
        extra = dict(bundle)
        known = {
            name: extra.pop(media) for media, name in _MEDIA.items() if isinstance(extra.get(media), str)
        }
        for media, name in ((DATA_FORM, "data"), (CHART_FORM, "chart_data")):
            if isinstance(form := extra.pop(media, None), dict):
                known[name] = form
        value = extra.pop("application/json", extra.pop(VALUE_FORM, None))
        return cls(**known, json=value, is_main_result=is_main_result, extra=extra or None)

    def formats(self) -> list[str]:
        names = (
            name for name in (*_MEDIA.values(), "json", "data", "chart") if getattr(self, name) is not None
        )
        return [*names, *(self.extra or ())]

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def __repr__(self) -> str:
        return f"Result({self.text})" if self.text else f"Result(Formats: {', '.join(self.formats())})"


@dataclass
class Logs(_AsJson):
    stdout: list[str] = field(default_factory=list)
    stderr: list[str] = field(default_factory=list)


@dataclass
class Execution(_AsJson):
    results: list[Result] = field(default_factory=list)
    logs: Logs = field(default_factory=Logs)
    error: ExecutionError | None = None
    execution_count: int | None = None

    @property
    def text(self) -> str | None:
        """The last expression, as plain text."""
        return next((result.text for result in self.results if result.is_main_result), None)


@dataclass
class TimedOutCell:
    """What the HTTP API adds to the error of a cell that timed out."""

    execution: Execution
    started: bool


@dataclass
class Context:
    """A code context: one kernel, with variables of its own, beside the sandbox's others."""

    id: str
    language: str
    cwd: str
    """Where its kernel starts."""


@dataclass
class Variable:
    name: str
    type: str
    shape: str
    """An array's or a table's dimensions, or a collection's length."""
    preview: str
    """Of a plain value."""


@dataclass
class CodeEvent:
    """One of the fields is set. The last event has the whole `execution`."""

    output: OutputMessage | None = None
    result: Result | None = None
    execution: Execution | None = None


@dataclass
class CommandEvent:
    """One of the fields is set. The first event has `pid`, and the last `exit_code`."""

    pid: int | None = None
    stdout: str | None = None
    stderr: str | None = None
    exit_code: int | None = None


@dataclass
class ProcessEvent:
    """As a `CommandEvent`, but output is the bytes that were written. A terminal's are in `pty`."""

    __pydantic_config__ = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    pid: int | None = None
    stdout: bytes | None = None
    stderr: bytes | None = None
    pty: bytes | None = None
    exit_code: int | None = None


@dataclass
class PtySize:
    rows: int
    cols: int


@dataclass
class CommandResult:
    stderr: str
    stdout: str
    exit_code: int
    error: str | None


@dataclass
class ProcessInfo:
    pid: int
    cmd: str
    args: list[str]
    envs: dict[str, str]
    cwd: str | None
    tag: str | None = None


class FileType(StrEnum):
    FILE = "file"
    DIR = "dir"
    SYMLINK = "symlink"


@dataclass
class EntryInfo:
    name: str
    type: FileType
    path: str
    size: int
    mode: int
    permissions: str
    owner: str
    group: str
    modified_time: datetime
    symlink_target: str | None = None
    symlink_target_type: FileType | None = None
    """None for a link that leads nowhere."""
    metadata: dict[str, str] | None = None
    note: str | None = None
    """After a write: what the workspace has to say, such as that the change is held."""


class FilesystemEventType(StrEnum):
    CREATE = "create"
    WRITE = "write"
    REMOVE = "remove"
    RENAME = "rename"
    """It has been moved away. Its new name gets a `create`."""
    CHMOD = "chmod"


@dataclass
class FilesystemEvent:
    name: str
    """Its path from the watched folder."""
    type: FilesystemEventType
    entry: EntryInfo | None = None


@dataclass
class Watcher:
    watcher_id: str


class SandboxState(StrEnum):
    RUNNING = "running"
    PAUSED = "paused"
    STOPPED = "stopped"
    """Its machine has died. `restore` brings it back."""


@dataclass
class Lifecycle:
    on_timeout: Literal["kill", "pause"] = "kill"
    auto_resume: bool = False
    """Once it is paused, the next request for its code, commands, files or ports wakes it."""
    keep_memory: bool = True
    """False if the pause at its timeout keeps only the disk."""


@dataclass
class VolumeMount:
    name: str
    path: str
    volume_id: str


@dataclass
class SandboxInfo:
    sandbox_id: str
    template_id: str
    metadata: dict[str, str]
    started_at: datetime
    end_at: datetime | None
    state: SandboxState
    cpu_count: int
    memory_mb: int
    vmm: str
    went_back_to: datetime | None = None
    """The time of its last pause, if it ended with no kill after that, and so lost what it had done since."""
    lifecycle: Lifecycle = field(default_factory=Lifecycle)
    disk_mb: int = 0
    volume_mounts: list[VolumeMount] = field(default_factory=list)

    @property
    def went_back_note(self) -> str:
        """`went_back_to` as a sentence, or nothing."""
        if not self.went_back_to:
            return ""
        return (
            f"Sandbox {self.sandbox_id} ended without a pause, and went back to its pause or snapshot of "
            f"{self.went_back_to:%Y-%m-%d %H:%M:%S} UTC: what it did after that is lost."
        )


@dataclass
class SandboxQuery:
    metadata: dict[str, str] | None = None
    state: list[SandboxState] | None = None


@dataclass
class SandboxMetrics:
    cpu_count: int
    cpu_used_pct: float
    """Since the last reading, or since the boot."""
    disk_total: int
    disk_used: int
    mem_total: int
    mem_used: int
    timestamp: datetime
    mem_cache: int = 0


@dataclass
class LogEntry:
    timestamp: datetime
    kind: Literal["code", "command", "refused", "secret", "state"]
    text: str


@dataclass
class SnapshotInfo:
    snapshot_id: str
    names: list[str]
    created_at: datetime


@dataclass
class TemplateInfo:
    template_id: str
    built: bool


@dataclass
class Usage:
    """Memory and storage are in bytes."""

    tenant: str
    machines: int
    max_machines: int
    memory: int
    max_memory: int | None
    storage: int
    max_storage: int
    snapshots: dict[str, int]
    """What each stores beyond the older ones, by id."""


@dataclass
class Screen:
    """The screen's size, and where the pointer is."""

    width: int
    height: int
    x: int
    y: int


@dataclass
class Token:
    token: str
    expires_in: float
    """Seconds."""


@dataclass
class Done:
    done: bool = True
    """False if there was nothing to do."""


Button = Literal["left", "middle", "right"]
Direction = Literal["up", "down", "left", "right"]
