"""A gateway's agent on one node: a Ray actor that takes in snapshots and opens forks for the workers."""

from __future__ import annotations

import asyncio
import threading
from collections import deque

from zeish_kernel import settings
from zeish_kernel.base import drivers
from zeish_kernel.base.home import Home
from zeish_kernel.base.locks import OwnedFolder
from zeish_kernel.base.version import VERSION
from zeish_kernel.cluster import cleanup, permits, worker
from zeish_kernel.cluster.records import Job
from zeish_kernel.cluster.transfer_endpoint import TransferEndpoint
from zeish_kernel.errors import SnapshotMismatch, ZeishError
from zeish_kernel.machine import choice
from zeish_kernel.store import memory_files, names
from zeish_kernel.store.records import Node
from zeish_kernel.store.store import Store


class NodeAgent(TransferEndpoint):
    """Its home is the `ZEISH_HOME` that `ray start` had."""

    def __init__(self) -> None:
        home = Home()
        self._cleanup = cleanup.start(home)
        super().__init__(Store(home))
        self._permits = OwnedFolder(cleanup.agents(home))
        self._open: dict[str, Node] = {}
        self._closed: deque[str] = deque(maxlen=1000)

    def release(self) -> str:
        return VERSION

    def live(self) -> None:
        """Never returns, so that its caller hears of this node agent's death."""
        threading.Event().wait()

    def objection(self, job: Job) -> str | None:
        """Why this node can't load the job's snapshot."""
        runtime = worker.NodeRuntime.of(self.store, job)
        try:
            if drivers.demands_kvm(own := settings.load(self.store.folder).vmm):
                runtime.settings.vmm = own
            asyncio.run(choice.loader(runtime, job.node))
        except SnapshotMismatch as error:
            return error.reason
        except ZeishError as error:
            return error.summary
        return None

    def open(self, fork: str, node_id: str) -> str:
        """Returns the path of the fork's permit. The one memory file that its clones share is ready."""
        node = self._open[fork] = self.store.pin(node_id)
        with self.store.needing_room():
            memory_files.prepare(self.store, node)
            (permit := self._permits.path / fork).touch()
        if fork in self._closed:  # an interrupt overtook this call
            self.close(fork)
        return str(permit)

    def interrupt(self, fork: str) -> None:
        permits.interrupt(self._permits.path / fork)

    def close(self, fork: str) -> None:
        self._closed.append(fork)
        permits.revoke(self.store, self._permits.path / fork)
        if node := self._open.pop(fork, None):
            self.store.unpin(node)

    def forget(self, node_id: str) -> None:
        """A kept clone has gone home."""
        names.drop_node(self.store, node_id, f"{permits.KEPT}*")

    def tidy(self) -> None:
        cleanup.tidy(self.store)
