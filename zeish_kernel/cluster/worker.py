"""One clone on a node, as a Ray task."""

from __future__ import annotations

import asyncio
import pickle
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import ray

from zeish_kernel.base.home import Home
from zeish_kernel.base.race import first
from zeish_kernel.cluster import permits
from zeish_kernel.cluster.records import Job, Report
from zeish_kernel.fork.clone import Clone, Outcome, Task
from zeish_kernel.kernel.message import Message
from zeish_kernel.runtime import Runtime
from zeish_kernel.settings import Settings
from zeish_kernel.store.records import Ref
from zeish_kernel.store.store import Store, new_id
from zeish_kernel.workspace import Workspace

_POLL_SECONDS = 0.05
_BACKLOG = 64


@dataclass
class NodeRuntime(Runtime):
    """The kernel's settings and variables, with none of this node's, and no way to its files."""

    env: dict[str, str] = field(default_factory=dict)
    signer: str = field(default="", repr=False)

    @classmethod
    def of(cls, store: Store, job: Job) -> NodeRuntime:
        settings = Settings(**{**job.settings, "workspace": "none", "data_folders": ()})
        return cls(store, settings, store.folder, label=job.label, env=job.env, signer=job.authority)

    def guest_env(self) -> dict[str, str]:
        return dict(self.env)

    def authority(self) -> str:
        return self.signer


class _Attempt:
    """Runs in a thread of its own, so that a slow reader doesn't hold up a timeout or an interrupt."""

    def __init__(self, job: Job, task: Task, permit: Path) -> None:
        self._job = job
        self._permit = permit
        keep = task.keep and replace(task.keep, scope=permits.KEPT + task.keep.scope)
        if task.collect and not keep:  # the files go home in a snapshot
            keep = Ref(permits.passing_scope(permit), "kept", new_id())
        self._task = replace(task, keep=keep, collect=())
        self.messages: queue.SimpleQueue[list[bytes] | None] = queue.SimpleQueue()
        """None is the last."""
        self.abandoned = threading.Event()
        self.notices: list[str] = []
        self.secret_uses: dict[str, float] = {}

    def run(self) -> Outcome | None:
        """None if the fork is no longer open here."""
        try:
            with permits.hold(self._permit) as held, Store(Home()) as store:
                return None if held.revoked else asyncio.run(self._run(store, held))
        except FileNotFoundError:
            if self._permit.exists():
                raise
            return None
        finally:
            self.messages.put(None)

    async def _run(self, store: Store, held: permits.Held) -> Outcome | None:
        if held.interrupted:
            return Outcome.not_started()
        runtime, interrupted = NodeRuntime.of(store, self._job), asyncio.Event()
        runtime.notices, runtime.secret_uses = self.notices, self.secret_uses
        clone = Clone(runtime, Workspace(runtime), self._task, self._heard)
        running = asyncio.ensure_future(clone.run(self._job.node, interrupted, asyncio.Semaphore()))
        return None if await first(running, self._watch(held, interrupted)) else running.result()

    async def _watch(self, held: permits.Held, interrupted: asyncio.Event) -> None:
        while not held.revoked and not self.abandoned.is_set():
            if held.interrupted:
                interrupted.set()
            await asyncio.sleep(_POLL_SECONDS)

    async def _heard(self, message: Message) -> None:
        if message.kind not in ("status", "execute_input"):
            while self.messages.qsize() >= _BACKLOG:
                await asyncio.sleep(_POLL_SECONDS / 5)
            self.messages.put(message.parts())


def pack(outcome: Outcome) -> bytes:
    try:
        return pickle.dumps(outcome)
    except RecursionError:
        text = "The clone's output is nested too deeply to leave its node: display less of it."
        return pickle.dumps(Outcome.failed("TooLarge", text))


def run_clone(job: Job, task: Task, permit_of: dict[str, str]) -> Iterator[Report]:
    """An empty report says that it has begun. If none has an outcome, the task must run elsewhere."""
    host = ray.get_runtime_context().get_node_id()
    attempt = _Attempt(job, task, Path(permit_of[host]))
    with ThreadPoolExecutor(1) as thread:
        try:
            running = thread.submit(attempt.run)
            yield Report(task.index, host, [])
            while True:
                batch = [attempt.messages.get() for _ in range(max(1, attempt.messages.qsize()))]
                messages = [parts for parts in batch if parts]
                if batch[-1] is None:
                    break
                yield Report(task.index, host, messages)
            if outcome := running.result():
                yield Report(
                    task.index, host, messages, pack(outcome), (*attempt.notices,), (*attempt.secret_uses,)
                )
        finally:
            attempt.abandoned.set()
