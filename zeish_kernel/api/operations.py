"""Every operation, once: its arguments, its answer and its route.

`sandboxes` carries them out. The SDK makes them, and the server, its OpenAPI document and the remote client are
all derived from this list.
"""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator, AsyncIterator
from functools import cache
from typing import Annotated, Any, ClassVar, Generic, Literal, Protocol, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from zeish_kernel.api import records as r
from zeish_kernel.api.exceptions import InvalidArgumentException

T = TypeVar("T")
Seconds = Annotated[float, Field(ge=0, le=1e8, description="Seconds. 0 is no limit.")]
Text = Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=100_000)]
Path = Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=4096)]
Name = Annotated[str, Field(min_length=1, max_length=200)]
Envs = dict[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], Text]
Pixel = Annotated[int, Field(ge=0, le=32767)]
Cells = Annotated[int, Field(ge=1, le=65535)]
Pid = Annotated[int, Field(ge=1, le=1 << 22)]


class Page(BaseModel, Generic[T]):
    model_config = ConfigDict(defer_build=True)

    items: list[T]
    next_token: str | None = None


class Operation(BaseModel, Generic[T]):
    """`T` is the answer, or each of a stream's."""

    model_config = ConfigDict(
        extra="forbid", defer_build=True, ser_json_bytes="base64", val_json_bytes="base64"
    )

    method: ClassVar[str]
    route: ClassVar[str]
    answer: ClassVar[Any]
    shape: ClassVar[Literal["call", "stream", "upload", "duplex"]] = "call"
    needs: ClassVar[Literal["key", "token"]] = "key"
    _body: AsyncIterator[bytes] | None = None

    def __init__(self, **arguments: Any) -> None:
        try:
            super().__init__(**arguments)
        except ValidationError as error:
            raise refusal(error) from None

    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]  # parsing JSON needn't call it

    def feed(self, body: AsyncIterator[bytes]) -> None:
        self._body = body

    @property
    def body(self) -> AsyncIterator[bytes]:
        """The bytes that an upload or a duplex sends."""
        assert self._body
        return self._body


class Backend(Protocol):
    """Where operations are carried out: in this process, or on a server."""

    async def call(self, operation: Operation[T]) -> T: ...

    def stream(self, operation: Operation[T]) -> AsyncGenerator[T]: ...

    async def close(self) -> None: ...


def refusal(error: ValidationError) -> InvalidArgumentException:
    first = error.errors(include_url=False, include_input=False, include_context=False)[0]
    where = ".".join(map(str, first["loc"]))[:100] or "request"
    return InvalidArgumentException(f"`{where}` can't be used", first["msg"][0].lower() + first["msg"][1:])


@cache
def adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def in_route(route: str) -> list[str]:
    """The arguments that travel in the path. A POST's others are its JSON body, and any other's its query."""
    return re.findall(r"{(\w+)}", route)


ALL: list[type[Operation[Any]]] = []
Kind = TypeVar("Kind", bound=type[Operation[Any]])


class at:
    """Gives an operation its route under /api/v1, and its answer's type."""

    def __init__(self, route: str, answer: Any, shape: Any = "call") -> None:
        self._facts = route, answer, shape

    def __call__(self, kind: Kind) -> Kind:
        route, kind.answer, kind.shape = self._facts
        kind.method, kind.route = route.replace("~", "/sandboxes/{sandbox_id}").split()
        ALL.append(kind)
        return kind


class OnSandbox(Operation[T], Generic[T]):
    sandbox_id: Name


class InSandbox(OnSandbox[T], Generic[T]):
    """What a sandbox's own token allows."""

    needs = "token"


class Listing(Operation[Page[T]], Generic[T]):
    limit: int = Field(default=100, ge=1, le=1000)
    next_token: Name | None = None


@at("GET /templates", Page[r.TemplateInfo])
class ListTemplates(Listing[r.TemplateInfo]):
    """List the images that a sandbox can start from."""


@at("GET /usage", r.Usage)
class GetUsage(Operation[r.Usage]):
    """Give what the key's tenant uses, and its quotas."""


@at("POST /sandboxes", r.SandboxInfo)
class CreateSandbox(Operation[r.SandboxInfo]):
    """Start a sandbox from an image or a snapshot. After `timeout` it is killed, or as `lifecycle` says."""

    template: Name | None = None
    timeout: Seconds = 300
    metadata: dict[Name, Annotated[str, Field(max_length=4096)]] = Field(default={}, max_length=100)
    settings: dict[str, Any] = {}
    lifecycle: r.Lifecycle | None = None
    public_ports: bool | None = Field(
        default=None, description="Whether a server opens its ports to all who know its host name."
    )
    volume_mounts: dict[Path, Name] = Field(default={}, max_length=16, description="Names, by path.")


@at("GET /sandboxes", Page[r.SandboxInfo])
class ListSandboxes(Listing[r.SandboxInfo]):
    """List sandboxes, oldest first. Each `metadata` is `name=value`."""

    state: list[r.SandboxState] = []
    metadata: list[str] = []


@at("GET ~", r.SandboxInfo)
class GetSandbox(OnSandbox[r.SandboxInfo]):
    """Describe a sandbox."""


@at("DELETE ~", r.Done)
class KillSandbox(OnSandbox[r.Done]):
    """Destroy a sandbox. Its snapshots stay."""


@at("POST ~/pause", r.Done)
class PauseSandbox(OnSandbox[r.Done]):
    """Save a sandbox and end its machine, once its running cells have ended.

    If `keep_memory` is false, it wakes by a boot, with only its disk.
    """

    keep_memory: bool | None = None


@at("POST ~/resume", r.SandboxInfo)
class ResumeSandbox(OnSandbox[r.SandboxInfo]):
    """Wake a sandbox if it is paused, or has died since a pause. `timeout` only extends a running one's life.

    `secrets` are changes as for UpdateSecrets, which one that wakes gets first.
    """

    timeout: Seconds | None = None
    secrets: dict[str, Any] = {}


@at("POST ~/timeout", r.SandboxInfo)
class SetTimeout(OnSandbox[r.SandboxInfo]):
    """Set a sandbox's lifetime, from now."""

    timeout: Seconds


@at("POST ~/clone", list[r.SandboxInfo])
class CloneSandbox(OnSandbox[list[r.SandboxInfo]]):
    """Fork a sandbox into live ones: all of them, or none."""

    count: int = Field(default=1, ge=1, le=4096)
    timeout: Seconds | None = None


@at("POST ~/map", list[r.Execution])
class MapCode(OnSandbox[list[r.Execution]]):
    """Run code in one throw-away clone for each pickled item. Only the clones unpickle them."""

    code: str
    items: list[bytes] = Field(max_length=10_000)
    on: Name | None = None
    jobs: int | None = Field(default=None, ge=1, le=4096)
    timeout: Seconds = 300


@at("POST ~/token", r.Token)
class IssueToken(OnSandbox[r.Token]):
    """Get a short-lived token for the code, commands, files and desktop of one running sandbox."""


@at("GET ~/metrics", r.SandboxMetrics)
class GetMetrics(OnSandbox[r.SandboxMetrics]):
    """Read a sandbox's use of CPU, memory and disk, as its guest reports it."""


@at("GET ~/metrics/history", list[r.SandboxMetrics])
class ListMetrics(OnSandbox[list[r.SandboxMetrics]]):
    """List the last hour's readings, one for every 5 s. `start` and `end` are seconds since 1970."""

    start: float | None = None
    end: float | None = None


@at("GET ~/logs", list[r.LogEntry])
class GetLogs(OnSandbox[list[r.LogEntry]]):
    """List what a sandbox ran, where its secrets went, and the connections that its policy refused, oldest first."""


@at("POST ~/network", r.Done)
class UpdateNetwork(OnSandbox[r.Done]):
    """Replace a running sandbox's `network` setting. Without one, it gets the default."""

    network: list[Annotated[str, Field(max_length=300)]] | None = Field(default=None, max_length=1000)


@at("POST ~/secrets", r.Done)
class UpdateSecrets(OnSandbox[r.Done]):
    """Change a running sandbox's secrets. Each is `{value, hosts}`, a new value alone, or null to withdraw it."""

    secrets: dict[str, Any]
    replace_rules: bool = Field(
        default=False, description="Whether all that set a header are withdrawn first."
    )


@at("POST ~/snapshots", r.SnapshotInfo)
class CreateSnapshot(OnSandbox[r.SnapshotInfo]):
    """Save a sandbox's memory, processes and disk. The snapshot stays until it is deleted."""

    name: Name | None = None


@at("POST ~/restore", r.SandboxInfo)
class RestoreSnapshot(OnSandbox[r.SandboxInfo]):
    """Rewind a sandbox to a snapshot's name or id. A failure leaves it as it was."""

    snapshot: Name


@at("GET /snapshots", Page[r.SnapshotInfo])
class ListSnapshots(Listing[r.SnapshotInfo]):
    """List snapshots, oldest first: all, or those of one sandbox and its clones."""

    sandbox_id: Name | None = None


@at("DELETE /snapshots/{snapshot_id}", r.Done)
class DeleteSnapshot(Operation[r.Done]):
    """Delete a snapshot. Sandboxes that started from it run on."""

    snapshot_id: Name


@at("POST ~/code", r.CodeEvent, "stream")
class RunCode(InSandbox[r.CodeEvent]):
    """Run a cell. With `stream`, output is also sent as it comes. A timeout or a disconnect interrupts it."""

    code: str
    envs: Envs = {}
    timeout: Seconds = 300
    stream: bool = False
    context_id: Name | None = None
    language: Name | None = None
    json_values: bool | None = Field(
        default=None, description="Whether a list or a dict is given as JSON too."
    )


@at("GET ~/languages", list[str])
class ListLanguages(InSandbox[list[str]]):
    """List the languages that the image has a kernel for."""


@at("GET ~/variables", list[r.Variable])
class ListVariables(InSandbox[list[r.Variable]]):
    """List the default context's first 2,000 variables, once its running cell has ended."""


@at("POST ~/contexts", r.Context)
class CreateContext(InSandbox[r.Context]):
    """Start another kernel. It shares the sandbox's files, and has variables of its own."""

    cwd: Path | None = None
    language: Name = "python"


@at("GET ~/contexts", list[r.Context])
class ListContexts(InSandbox[list[r.Context]]):
    """List the code contexts, the default one first."""


@at("POST ~/contexts/{context_id}/restart", r.Done)
class RestartContext(InSandbox[r.Done]):
    """Give a context a new kernel, even in a stuck cell. The processes that its cells started end too."""

    context_id: Name


@at("DELETE ~/contexts/{context_id}", r.Done)
class RemoveContext(InSandbox[r.Done]):
    """End a context, with the processes that its cells started."""

    context_id: Name


@at("POST ~/commands", r.CommandEvent, "stream")
class RunCommand(InSandbox[r.CommandEvent]):
    """Run a shell command, which `timeout` kills. With `background`, the only event is its pid."""

    cmd: Text
    background: bool = False
    envs: Envs = {}
    user: Name | None = None
    cwd: Path | None = None
    stdin: bool = False
    timeout: Seconds = 60


@at("GET ~/commands", list[r.ProcessInfo])
class ListCommands(InSandbox[list[r.ProcessInfo]]):
    """List the commands that are running."""


@at("GET ~/commands/{pid}", r.CommandEvent, "stream")
class WatchCommand(InSandbox[r.CommandEvent]):
    """Follow a command to its end, from the oldest output that is kept."""

    pid: Pid


@at("DELETE ~/commands/{pid}", r.Done)
class KillCommand(InSandbox[r.Done]):
    """Kill a command and all that it started."""

    pid: Pid


@at("POST ~/commands/{pid}/stdin", r.Done)
class SendStdin(InSandbox[r.Done]):
    """Write to a command's input, and with `close` end it."""

    pid: Pid
    data: bytes = b""
    close: bool = False
    timeout: Seconds = 60


@at("POST ~/commands/{pid}/signal", r.Done)
class SignalCommand(InSandbox[r.Done]):
    """Send a signal to a command's process group."""

    pid: Pid
    signal: int = Field(ge=1, le=64)


@at("POST ~/commands/{pid}/size", r.Done)
class ResizeTerminal(InSandbox[r.Done]):
    """Change the size of a command's terminal."""

    pid: Pid
    rows: Cells
    cols: Cells


class TerminalSize(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    rows: Cells
    cols: Cells


@at("POST ~/processes", r.ProcessEvent, "stream")
class RunProcess(InSandbox[r.ProcessEvent]):
    """Run a program as a command, in a terminal if `pty` is given. Its output is bytes, and it outlives the request."""

    argv: list[Annotated[str, Field(pattern=r"^[^\x00]*$")]] = Field(min_length=1, max_length=10_000)
    envs: Envs = {}
    user: Name | None = None
    cwd: Path | None = None
    stdin: bool = False
    pty: TerminalSize | None = None
    tag: Name | None = None
    timeout: Seconds = 60


@at("GET ~/processes/{pid}", r.ProcessEvent, "stream")
class WatchProcess(InSandbox[r.ProcessEvent]):
    """Follow a command's bytes to its end: from the oldest that are kept, or without `replay` from now."""

    pid: Pid
    replay: bool = True


class OnPath(InSandbox[T], Generic[T]):
    """`user` is whose home `~` is, and who owns what is made."""

    path: Path
    user: Name | None = None


@at("GET ~/files/content", bytes, "stream")
class ReadFile(OnPath[bytes]):
    """Read a file."""


@at("PUT ~/files/content", r.EntryInfo, "upload")
class WriteFile(OnPath[r.EntryInfo]):
    """Write a file and any missing folders. A transfer that fails leaves the old file.

    Each `metadata` is `name=value`. With `gzip`, the body is compressed.
    """

    metadata: list[Annotated[str, Field(pattern=r"^[!-<>-~]{1,200}=[ -~]*$", max_length=4096)]] = []
    gzip: bool = False


@at("GET ~/files", list[r.EntryInfo])
class ListFiles(OnPath[list[r.EntryInfo]]):
    """List a folder."""

    depth: int = Field(default=1, ge=1, le=100)


@at("DELETE ~/files", r.Done)
class RemoveFile(OnPath[r.Done]):
    """Remove a file, or a folder with all in it."""


@at("GET ~/files/info", r.EntryInfo)
class GetFile(OnPath[r.EntryInfo]):
    """Describe a file or a folder."""


@at("POST ~/files/folders", r.Done)
class MakeFolder(OnPath[r.Done]):
    """Make a folder and those above it."""


@at("POST ~/files/rename", r.EntryInfo)
class RenameFile(InSandbox[r.EntryInfo]):
    """Move a file or a folder."""

    old_path: Path
    new_path: Path
    user: Name | None = None


@at("POST ~/watchers", r.Watcher)
class CreateWatcher(OnPath[r.Watcher]):
    """Begin to note what changes in a folder."""

    recursive: bool = False
    include_entry: bool = False


@at("POST ~/watchers/{watcher_id}/events", list[r.FilesystemEvent])
class TakeEvents(InSandbox[list[r.FilesystemEvent]]):
    """Take the changes since the last call. If there are none, wait up to `wait` seconds for one."""

    watcher_id: Name
    wait: float = Field(default=0, ge=0, le=60)


@at("DELETE ~/watchers/{watcher_id}", r.Done)
class RemoveWatcher(InSandbox[r.Done]):
    """Stop a watcher."""

    watcher_id: Name


@at("POST ~/desktop", r.Screen)
class StartDesktop(InSandbox[r.Screen]):
    """Start the desktop at this size unless it runs, and describe its screen."""

    width: int = Field(default=1024, ge=64, le=4096)
    height: int = Field(default=768, ge=64, le=4096)


@at("GET ~/desktop/screenshot", bytes, "stream")
class Screenshot(InSandbox[bytes]):
    """Get the screen as a PNG."""


@at("POST ~/desktop/mouse", r.Done)
class UseMouse(InSandbox[r.Done]):
    """Move the pointer to `x` and `y` if they are given, and then act `count` times."""

    action: Literal["move", "click", "press", "release", "scroll"]
    x: Pixel | None = None
    y: Pixel | None = None
    button: r.Button = "left"
    direction: r.Direction = "down"
    count: int = Field(default=1, ge=1, le=100)


@at("POST ~/desktop/type", r.Done)
class TypeText(InSandbox[r.Done]):
    """Type text into the window that has the focus."""

    text: Annotated[Text, Field(max_length=10_000)]


@at("POST ~/desktop/key", r.Done)
class PressKey(InSandbox[r.Done]):
    """Press a key or a chord, such as `enter` or `ctrl+c`."""

    key: str = Field(pattern=r"^[A-Za-z0-9_]+(\+[A-Za-z0-9_]+)*$", max_length=100)


@at("GET ~/ports/{port}", bytes, "duplex")
class ConnectPort(InSandbox[bytes]):
    """Connect to a guest's TCP port by WebSocket. An empty message ends one direction."""

    port: int = Field(ge=1, le=65535)
