"""A sandbox: the SDK's handle on a machine, here or on a server."""

from __future__ import annotations

import builtins
import os
import warnings
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, Self

from zeish_kernel.api import operations as ops
from zeish_kernel.api import records as r
from zeish_kernel.api.exceptions import (
    EmulationWarning,
    SandboxException,
    SandboxNotFoundException,
    WentBackWarning,
)
from zeish_kernel.api.local import CreateHere
from zeish_kernel.base import drivers
from zeish_kernel.sdk import engine, map_items, ports
from zeish_kernel.sdk import lifecycle as lifecycles
from zeish_kernel.sdk import network as networks
from zeish_kernel.sdk.commands import AsyncCommands
from zeish_kernel.sdk.desktop import AsyncDesktop
from zeish_kernel.sdk.files import AsyncFiles
from zeish_kernel.sdk.handle import AsyncPaginator, Callback, Handle, backend_for, local_backend, notify
from zeish_kernel.sdk.misuse import explains_class_calls, not_created
from zeish_kernel.sdk.terminals import AsyncPty


def _id_of(context: r.Context | str) -> str:
    return context.id if isinstance(context, r.Context) else context


def _by_name(mounts: Mapping[Any, Any]) -> object:
    """What is of another type is left for the operation to refuse."""
    if not isinstance(mounts, Mapping):
        return mounts
    return {str(path): getattr(volume, "name", volume) for path, volume in mounts.items()}


def creation(
    timeout: float | None,
    metadata: dict[str, str] | None = None,
    lifecycle: r.Lifecycle | Mapping[str, Any] | None = None,
    allow_internet_access: bool | None = None,
    volume_mounts: Mapping[Any, Any] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """The arguments of `create`, as its operation takes them."""
    if rules := networks.rules(settings.get("network")):
        settings["secrets"] = {**(settings.get("secrets") or {}), **rules}
    settings["network"] = networks.setting(settings.get("network"), allow_internet_access)
    return {
        "timeout": 300 if timeout is None else timeout,
        "metadata": metadata or {},
        "settings": {name: value for name, value in settings.items() if value is not None},
        "lifecycle": lifecycles.record(lifecycle),
        "volume_mounts": _by_name(volume_mounts or {}),
    }


@explains_class_calls
class AsyncSandbox:
    """Get one from `create`, `from_notebook`, `connect` or `fork`. Leaving its `async with` kills it."""

    def __init__(self, handle: Handle | None = None, *others: object, **options: object) -> None:
        if not handle or isinstance(handle, str) or others or options:
            raise not_created(self)
        self._handle = handle
        self.sandbox_id = handle.sandbox_id
        self.commands = AsyncCommands(handle)
        self.files = AsyncFiles(handle)
        self.pty = AsyncPty(handle)
        self.desktop = AsyncDesktop(handle)
        vars(self)["connect"] = self.resume  # E2B's `connect` is also a method that needs no id

    @classmethod
    def _with_id(cls, sandbox_id: str, api_url: str | None, api_key: str | None) -> AsyncSandbox:
        return cls(Handle(backend_for(api_url, api_key), sandbox_id))

    def __repr__(self) -> str:
        return f"<sandbox {self.sandbox_id}>"

    @classmethod
    async def create(
        cls,
        template: str | None = None,
        timeout: float | None = None,
        metadata: dict[str, str] | None = None,
        envs: dict[str, str] | Iterable[str] | None = None,
        *,
        secrets: Mapping[str, Any] | None = None,
        allow_internet_access: bool | None = None,
        lifecycle: r.Lifecycle | Mapping[str, Any] | None = None,
        volume_mounts: Mapping[Any, Any] | None = None,
        secure: bool | None = None,
        api_url: str | None = None,
        api_key: str | None = None,
        request_timeout: float | None = None,
        **settings: Any,
    ) -> AsyncSandbox:
        """Start from an image or a snapshot's id. It is killed after `timeout`: 300 s, or never with 0.

        `volume_mounts` has a `Volume`, or its name, for each path.
        `secure` changes nothing: no sandbox is reached without a key or a token.
        """
        arguments = creation(
            timeout,
            metadata,
            lifecycle,
            allow_internet_access,
            volume_mounts,
            envs=envs,
            secrets=secrets,
            **settings,
        )
        return await cls._start(
            backend_for(api_url, api_key), ops.CreateSandbox(template=template, **arguments)
        )

    @classmethod
    async def from_notebook(
        cls,
        path: str | os.PathLike[str],
        snapshot: str | None = None,
        *,
        branch: str | None = None,
        timeout: float | None = None,
        **settings: Any,
    ) -> AsyncSandbox:
        """A clone of a notebook on this host: of its running kernel, of where that ended, or of a `snapshot`.

        Its steps show in the notebook's history as `branch`, and its changes to files are held. `timeout` and the
        rest are as in `create`: of the notebook's own rights it has none.
        """
        given = creation(timeout, **settings)
        operation = CreateHere(notebook=os.fspath(path), template=snapshot, branch=branch, **given)
        return await cls._start(local_backend(), operation)

    @classmethod
    async def _start(cls, backend: ops.Backend, operation: ops.CreateSandbox) -> AsyncSandbox:
        info = await engine.run(backend.call(operation))
        if drivers.is_emulated(info.vmm):
            warnings.warn(
                f"This sandbox runs under {drivers.title(info.vmm)}'s emulation, which is no security boundary: "
                "for hostile code use a host with KVM (see `zeish doctor`).",
                EmulationWarning,
                stacklevel=1,
            )
        return cls(Handle(backend, info.sandbox_id))

    @classmethod
    async def connect(
        cls,
        sandbox_id: str,
        timeout: float | None = None,
        *,
        secrets: Mapping[str, Any] | None = None,
        api_url: str | None = None,
        api_key: str | None = None,
    ) -> AsyncSandbox:
        """A sandbox by its id, woken if it is paused. `secrets` are as for `update_secrets`."""
        return await cls._with_id(sandbox_id, api_url, api_key).resume(timeout, secrets=secrets)

    @staticmethod
    def list(
        query: r.SandboxQuery | None = None,
        limit: int = 100,
        next_token: str | None = None,
        *,
        api_url: str | None = None,
        api_key: str | None = None,
    ) -> AsyncPaginator[r.SandboxInfo]:
        """The running and paused sandboxes, oldest first, by their state or metadata."""
        query = query or r.SandboxQuery()
        pairs = [f"{name}={value}" for name, value in (query.metadata or {}).items()]
        listing = ops.ListSandboxes(
            limit=limit, next_token=next_token, state=query.state or [], metadata=pairs
        )
        return AsyncPaginator(backend_for(api_url, api_key), listing)

    @staticmethod
    async def delete_snapshot(
        snapshot_id: str, *, api_url: str | None = None, api_key: str | None = None
    ) -> bool:
        """Delete a snapshot. False if there is none with that id."""
        operation = ops.DeleteSnapshot(snapshot_id=snapshot_id)
        return (await engine.run(backend_for(api_url, api_key).call(operation))).done

    async def run_code(
        self,
        code: str,
        language: str | None = None,
        *,
        context: r.Context | str | None = None,
        on_stdout: Callback[r.OutputMessage] = None,
        on_stderr: Callback[r.OutputMessage] = None,
        on_result: Callback[r.Result] = None,
        on_error: Callback[r.ExecutionError] = None,
        envs: dict[str, str] | None = None,
        timeout: float | None = None,
        request_timeout: float | None = None,
    ) -> r.Execution:
        """Run a cell, whose error is returned. After `timeout` (300 s; 0 is none) it is interrupted.

        The `TimeoutException` then has its output so far.
        """
        stream, execution = bool(on_stdout or on_stderr or on_result), None
        async with self._handle.stream(
            ops.RunCode,
            code=code,
            language=language,
            envs=envs,
            timeout=timeout,
            stream=stream,
            context_id=None if context is None else _id_of(context),
        ) as events:
            async for event in events:
                execution = event.execution
                if event.output:
                    await notify(on_stderr if event.output.error else on_stdout, event.output)
                elif event.result:
                    await notify(on_result, event.result)
        if not execution:
            raise SandboxException("The cell's output ended before it did", "check the server's log")
        if execution.error:
            await notify(on_error, execution.error)
        return execution

    async def list_variables(self) -> builtins.list[r.Variable]:
        """Python's variables, each with its type and shape."""
        return await self._handle.call(ops.ListVariables)

    async def create_code_context(
        self, cwd: str | None = None, language: str | None = None, request_timeout: float | None = None
    ) -> r.Context:
        """Start another kernel, for `run_code(context=)`. It shares the files, and has variables of its own."""
        return await self._handle.call(ops.CreateContext, cwd=cwd, language=language)

    async def list_code_contexts(self) -> builtins.list[r.Context]:
        """Its contexts. The first is the default one, whose id is `default`."""
        return await self._handle.call(ops.ListContexts)

    async def restart_code_context(self, context: r.Context | str) -> None:
        """Give a context a new kernel, even in a stuck cell. Its variables and processes end; files stay."""
        await self._handle.call(ops.RestartContext, context_id=_id_of(context))

    async def remove_code_context(self, context: r.Context | str) -> None:
        """End a context, with the processes that its cells started."""
        await self._handle.call(ops.RemoveContext, context_id=_id_of(context))

    async def map(
        self,
        code: str,
        items: Iterable[Any],
        on: str | None = None,
        *,
        jobs: int | None = None,
        timeout: float | None = None,
    ) -> builtins.list[r.Execution]:
        """Run a cell in one throw-away clone for each `item`. A clone's failure or timeout is its result."""
        pickled = await map_items.pickled(self._handle, items)
        return await self._handle.call(
            ops.MapCode, code=code, items=pickled, on=on, jobs=jobs, timeout=timeout
        )

    async def create_snapshot(self, name: str | None = None) -> r.SnapshotInfo:
        """Save memory, processes and disk. The snapshot stays until it is deleted, even after a `kill`."""
        return await self._handle.call(ops.CreateSnapshot, name=name)

    def list_snapshots(
        self, limit: int = 100, next_token: str | None = None
    ) -> AsyncPaginator[r.SnapshotInfo]:
        """The snapshots of this sandbox, and of those that it was forked from or into. On the class, all."""
        listing = ops.ListSnapshots(sandbox_id=self.sandbox_id or None, limit=limit, next_token=next_token)
        return AsyncPaginator(self._handle.backend, listing)

    async def restore(self, snapshot: str | r.SnapshotInfo) -> None:
        """Rewind to a name or an id, even from a dead machine. It stops cells. A failure changes nothing else."""
        name = snapshot.snapshot_id if isinstance(snapshot, r.SnapshotInfo) else snapshot
        await self._handle.call(ops.RestoreSnapshot, snapshot=name)

    async def fork(self, *, count: int = 1, timeout: float | None = None) -> builtins.list[AsyncSandbox]:
        """Live copies, which can fork again and outlive it. If one can't start, none is left."""
        infos = await self._handle.call(ops.CloneSandbox, count=count, timeout=timeout)
        return [type(self)(Handle(self._handle.backend, info.sandbox_id)) for info in infos]

    async def pause(self, keep_memory: bool | None = None) -> bool:
        """Save it and end its machine, until `connect`. False if it was paused already.

        With `keep_memory=False` it wakes by a boot, with only its disk.
        """
        return (await self._handle.call(ops.PauseSandbox, keep_memory=keep_memory)).done

    async def resume(self, timeout: float | None = None, *, secrets: Mapping[str, Any] | None = None) -> Self:
        """Wake it if it is paused. A `WentBackWarning` says that it had ended since its last pause."""
        info = await self._handle.call(ops.ResumeSandbox, timeout=timeout, secrets=secrets)
        if info.went_back_to:
            warnings.warn(info.went_back_note, WentBackWarning, stacklevel=1)
        return self

    async def kill(self) -> bool:
        """End it for good. False if it was gone already."""
        await engine.run(ports.close(self._handle))
        try:
            return (await self._handle.call(ops.KillSandbox)).done
        except SandboxNotFoundException:
            return False

    async def set_timeout(self, timeout: float) -> None:
        """Have its lifetime end this many seconds from now, or never with 0."""
        await self._handle.call(ops.SetTimeout, timeout=timeout)

    async def get_info(self) -> r.SandboxInfo:
        """Its size, lifetime and state: `running`, `paused`, or `stopped` once its machine has died."""
        return await self._handle.call(ops.GetSandbox)

    async def is_running(self) -> bool:
        """False too for one that is paused or gone."""
        try:
            return (await self.get_info()).state == r.SandboxState.RUNNING
        except SandboxNotFoundException:
            return False

    async def get_metrics(
        self, start: datetime | None = None, end: datetime | None = None
    ) -> builtins.list[r.SandboxMetrics]:
        """Its CPU, memory and disk now. With `start` or `end`, those of the last hour's readings, 5 s apart."""
        if not start and not end:
            return [await self._handle.call(ops.GetMetrics)]
        return await self._handle.call(
            ops.ListMetrics, start=start and start.timestamp(), end=end and end.timestamp()
        )

    async def get_logs(self) -> builtins.list[r.LogEntry]:
        """What it ran, which connections its policy refused, where its secrets went, and what became of it."""
        return await self._handle.call(ops.GetLogs)

    async def update_network(self, network: Any) -> None:
        """Replace its policy while it runs. `network` is as in `create`, and `{}` is the default one."""
        options = dict(network) if isinstance(network, Mapping) else network
        internet = options.pop("allow_internet_access", None) if isinstance(options, dict) else None
        rules = networks.rules(options)
        await self._handle.call(ops.UpdateNetwork, network=networks.entries(options, internet))
        if isinstance(options, dict):
            await self._handle.call(ops.UpdateSecrets, secrets=rules, replace_rules=True)

    async def update_secrets(self, secrets: Mapping[str, Any]) -> None:
        """Change the secrets that are named. Each is as in `create`, a new value, or None to withdraw it."""
        await self._handle.call(ops.UpdateSecrets, secrets=secrets)

    async def forward_port(self, port: int, host_port: int = 0) -> int:
        """Make a guest's TCP port reachable on this host's loopback, at the port that is returned."""
        return await engine.run(ports.forward(self._handle, port, host_port))

    def get_host(self, port: int) -> str:
        """`127.0.0.1:N`, forwarded to a guest's port."""
        return f"127.0.0.1:{engine.finish(self.forward_port(port))}"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.kill()
