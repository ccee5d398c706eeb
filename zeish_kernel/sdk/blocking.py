"""The synchronous SDK. Each method is the asynchronous one, run to its end in the caller's thread."""

from __future__ import annotations

import builtins
import contextlib
import functools
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import Any, Concatenate, Generic, Literal, ParamSpec, Self, TypeVar, overload

from zeish_kernel.api.records import CommandResult, SandboxInfo, SnapshotInfo
from zeish_kernel.sdk.commands import AsyncCommandHandle, AsyncCommands, Output
from zeish_kernel.sdk.desktop import AsyncDesktop
from zeish_kernel.sdk.engine import finish
from zeish_kernel.sdk.files import AsyncFiles
from zeish_kernel.sdk.handle import AsyncPaginator
from zeish_kernel.sdk.misuse import explains_class_calls, not_created
from zeish_kernel.sdk.sandbox import AsyncSandbox
from zeish_kernel.sdk.terminals import AsyncPty
from zeish_kernel.sdk.volumes import AsyncVolume
from zeish_kernel.sdk.watching import AsyncWatchHandle

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


class Twin(Generic[T]):
    def __init__(self, twin: T) -> None:
        self._twin = twin

    def __repr__(self) -> str:
        return repr(self._twin)


def method(source: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(source)
    def call(self: Any, /, *args: P.args, **options: P.kwargs) -> T:
        return finish(source(self._twin, *args, **options))

    return call


def _wrapping(
    source: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]], wrap: Callable[[T], U]
) -> Callable[Concatenate[Any, P], U]:
    """A method whose result has a synchronous twin too."""

    @functools.wraps(source)
    def call(self: Any, /, *args: P.args, **options: P.kwargs) -> U:
        return wrap(finish(source(self._twin, *args, **options)))

    return call


def _function(source: Callable[P, T], then: Callable[[T], U]) -> staticmethod[P, U]:
    @functools.wraps(source)
    def call(*args: P.args, **options: P.kwargs) -> U:
        return then(source(*args, **options))

    return staticmethod(call)


class Paginator(Twin[AsyncPaginator[T]], Generic[T]):
    """Pages as in E2B. Iterating over it gives the items of all that are left."""

    @property
    def has_next(self) -> bool:
        return self._twin.has_next

    @property
    def next_token(self) -> str | None:
        return self._twin.next_token

    def next_items(self) -> list[T]:
        return finish(self._twin.next_items())

    def __iter__(self) -> Iterator[T]:
        while self.has_next:
            yield from self.next_items()


class CommandHandle(Twin[AsyncCommandHandle]):
    """A command that runs whether or not anyone waits for it. Its callbacks are called during `wait`."""

    @property
    def pid(self) -> int:
        return self._twin.pid

    def __iter__(self) -> Iterator[Output]:
        with contextlib.suppress(StopAsyncIteration):
            while True:
                yield finish(self._twin.__anext__())

    wait = method(AsyncCommandHandle.wait)
    disconnect = method(AsyncCommandHandle.disconnect)
    kill = method(AsyncCommandHandle.kill)
    send_stdin = method(AsyncCommandHandle.send_stdin)
    close_stdin = method(AsyncCommandHandle.close_stdin)


class Commands(Twin[AsyncCommands]):
    @overload
    def run(self, cmd: str, background: Literal[True], **options: object) -> CommandHandle: ...

    @overload
    def run(self, cmd: str, background: Literal[False] = False, **options: object) -> CommandResult: ...

    @functools.wraps(AsyncCommands.run)
    def run(self, *args: Any, **options: Any) -> Any:
        result = finish(self._twin.run(*args, **options))
        return CommandHandle(result) if isinstance(result, AsyncCommandHandle) else result

    def connect(self, pid: int) -> CommandHandle:
        return CommandHandle(finish(self._twin.connect(pid)))

    list = method(AsyncCommands.list)
    kill = method(AsyncCommands.kill)
    send_stdin = method(AsyncCommands.send_stdin)
    close_stdin = method(AsyncCommands.close_stdin)


class Pty(Twin[AsyncPty]):
    create = _wrapping(AsyncPty.create, CommandHandle)
    connect = _wrapping(AsyncPty.connect, CommandHandle)
    send_stdin = method(AsyncPty.send_stdin)
    resize = method(AsyncPty.resize)
    kill = method(AsyncPty.kill)


class WatchHandle(Twin[AsyncWatchHandle]):
    get_new_events = method(AsyncWatchHandle.get_new_events)
    stop = method(AsyncWatchHandle.stop)


class Files(Twin[AsyncFiles]):
    read = method(AsyncFiles.read)
    write = method(AsyncFiles.write)
    write_files = method(AsyncFiles.write_files)
    list = method(AsyncFiles.list)
    get_info = method(AsyncFiles.get_info)
    exists = method(AsyncFiles.exists)
    remove = method(AsyncFiles.remove)
    rename = method(AsyncFiles.rename)
    make_dir = method(AsyncFiles.make_dir)
    watch_dir = _wrapping(AsyncFiles.watch_dir, WatchHandle)


class Desktop(Twin[AsyncDesktop]):
    start = method(AsyncDesktop.start)
    screenshot = method(AsyncDesktop.screenshot)
    move = method(AsyncDesktop.move)
    click = method(AsyncDesktop.click)
    drag = method(AsyncDesktop.drag)
    scroll = method(AsyncDesktop.scroll)
    type = method(AsyncDesktop.type)
    key = method(AsyncDesktop.key)


def _volume(finding: Coroutine[Any, Any, AsyncVolume]) -> Volume:
    return Volume(finish(finding))


class Volume(Twin[AsyncVolume]):
    """Get one from `create` or `connect`. A path starts at its root."""

    def __init__(self, twin: AsyncVolume) -> None:
        super().__init__(twin)
        self.volume_id, self.name = twin.volume_id, twin.name
        vars(self).update(list=self.list_files, get_info=self.get_file_info)

    create = _function(AsyncVolume.create, _volume)
    connect = _function(AsyncVolume.connect, _volume)
    get_info = _function(AsyncVolume.get_info, finish)
    list = _function(AsyncVolume.list, finish)
    destroy = _function(AsyncVolume.destroy, finish)

    read_file = method(AsyncVolume.read_file)
    write_file = method(AsyncVolume.write_file)
    list_files = method(AsyncVolume.list_files)
    get_file_info = method(AsyncVolume.get_file_info)
    exists = method(AsyncVolume.exists)
    make_dir = method(AsyncVolume.make_dir)
    update_metadata = method(AsyncVolume.update_metadata)
    remove = method(AsyncVolume.remove)


def _sandbox(starting: Coroutine[Any, Any, AsyncSandbox]) -> Sandbox:
    return Sandbox(finish(starting))


def _sandboxes(pages: AsyncPaginator[SandboxInfo]) -> Paginator[SandboxInfo]:
    return Paginator(pages)


@explains_class_calls
class Sandbox(Twin[AsyncSandbox]):
    """Get one from `create`, `from_notebook`, `connect` or `fork`. Leaving its `with` kills it."""

    def __init__(self, twin: AsyncSandbox | None = None, *others: object, **options: object) -> None:
        if not isinstance(twin, AsyncSandbox) or others or options:
            raise not_created(self)
        super().__init__(twin)
        self.sandbox_id = twin.sandbox_id
        self.commands = Commands(twin.commands)
        self.files = Files(twin.files)
        self.pty = Pty(twin.pty)
        self.desktop = Desktop(twin.desktop)
        vars(self)["connect"] = self.resume

    @classmethod
    def _with_id(cls, sandbox_id: str, api_url: str | None, api_key: str | None) -> Sandbox:
        return cls(AsyncSandbox._with_id(sandbox_id, api_url, api_key))

    create = _function(AsyncSandbox.create, _sandbox)
    from_notebook = _function(AsyncSandbox.from_notebook, _sandbox)
    connect = _function(AsyncSandbox.connect, _sandbox)
    list = _function(AsyncSandbox.list, _sandboxes)
    delete_snapshot = _function(AsyncSandbox.delete_snapshot, finish)

    run_code = method(AsyncSandbox.run_code)
    list_variables = method(AsyncSandbox.list_variables)
    create_code_context = method(AsyncSandbox.create_code_context)
    list_code_contexts = method(AsyncSandbox.list_code_contexts)
    restart_code_context = method(AsyncSandbox.restart_code_context)
    remove_code_context = method(AsyncSandbox.remove_code_context)
    map = method(AsyncSandbox.map)
    create_snapshot = method(AsyncSandbox.create_snapshot)
    restore = method(AsyncSandbox.restore)
    pause = method(AsyncSandbox.pause)
    kill = method(AsyncSandbox.kill)
    set_timeout = method(AsyncSandbox.set_timeout)
    get_info = method(AsyncSandbox.get_info)
    is_running = method(AsyncSandbox.is_running)
    get_metrics = method(AsyncSandbox.get_metrics)
    get_logs = method(AsyncSandbox.get_logs)
    update_network = method(AsyncSandbox.update_network)
    update_secrets = method(AsyncSandbox.update_secrets)
    forward_port = method(AsyncSandbox.forward_port)

    def get_host(self, port: int) -> str:
        """`127.0.0.1:N`, forwarded to a guest's port."""
        return self._twin.get_host(port)

    def list_snapshots(self, limit: int = 100, next_token: str | None = None) -> Paginator[SnapshotInfo]:
        return Paginator(self._twin.list_snapshots(limit, next_token))

    def fork(self, *, count: int = 1, timeout: float | None = None) -> builtins.list[Sandbox]:
        """Live copies, each with a lifetime of its own. If one can't start, none is left."""
        return [Sandbox(twin) for twin in finish(self._twin.fork(count=count, timeout=timeout))]

    def resume(self, timeout: float | None = None, *, secrets: Mapping[str, Any] | None = None) -> Self:
        finish(self._twin.resume(timeout, secrets=secrets))
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
