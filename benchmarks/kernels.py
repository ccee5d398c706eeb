"""Kernels as Jupyter starts them, ours and the peers', timed from a request to its reply."""

from __future__ import annotations

import json
import os
import sys
import time
import uuid
from pathlib import Path

import zmq
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

from zeish_kernel import kernelspec
from zeish_kernel.base.home import Home
from zeish_kernel.machine import folders
from zeish_kernel.store import names
from zeish_kernel.store.store import Store


def hold(mebibytes: int) -> str:
    """A cell that makes an array, in which no two pages are alike and none is zeros."""
    return f"import numpy as np\ndata = np.arange(1, 1 + ({mebibytes} << 17))"


class Running:
    def __init__(self, folder: Path, spec: dict[str, object], scope: str = "") -> None:
        self.scope = scope
        specs = folder / ".kernels"
        (specs / "measured").mkdir(parents=True, exist_ok=True)
        (specs / "measured" / "kernel.json").write_text(json.dumps(spec))
        finder = KernelSpecManager(kernel_dirs=[str(specs)])
        self.manager = KernelManager(kernel_name="measured", kernel_spec_manager=finder, transport="ipc")
        self.manager.ip = str(folder / f".ipc-{uuid.uuid4().hex[:8]}")
        # Kishu finds its kernel by this name.
        self.manager.connection_file = str(folder / f"kernel-{uuid.uuid4()}.json")
        began = time.perf_counter()
        self.manager.start_kernel(cwd=str(folder))
        self.client = self.manager.client()
        # ZMQ's default of 0.1 s between tries would blur every start.
        self.client.context.setsockopt(zmq.RECONNECT_IVL, 5)
        self.client.start_channels(hb=False)
        self.run("1")
        self.start_seconds = time.perf_counter() - began

    @classmethod
    def local(cls, folder: Path, python: str = sys.executable) -> Running:
        argv = [python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return cls(folder, {"argv": argv, "display_name": "local", "language": "python"})

    @classmethod
    def zeish(cls, folder: Path, settings: dict[str, object], *, provisioner: bool = True) -> Running:
        """With no provisioner the relay is a plain command, as in VS Code, and so it ends at a restart."""
        scope = f"benchmark-{uuid.uuid4().hex}"
        settings = {**settings, "snapshot_scope": scope}
        spec = kernelspec.spec("zeish", settings)
        if not provisioner:
            spec = {**spec, "metadata": {}, "argv": [*spec["argv"], "--config", json.dumps(settings)]}
        return cls(folder, spec, scope)

    def restart(self, *, now: bool = False) -> float:
        """Returns the seconds until the manager has launched the next kernel."""
        began = time.perf_counter()
        self.manager.restart_kernel(now=now)
        return time.perf_counter() - began

    def run(self, *cells: str) -> float:
        """Send these at once. Returns the seconds until the last one's reply."""
        began = time.perf_counter()
        for cell in cells:
            self.client.execute(cell)
        for cell in cells:
            reply = self.client.get_shell_msg(timeout=3600)["content"]
            if reply["status"] != "ok":
                raise RuntimeError(f"{cell!r} failed: {reply.get('ename')}: {reply.get('evalue')}")
        return time.perf_counter() - began

    @property
    def pid(self) -> int:
        return int(self.manager.provisioner.pid)  # type: ignore[union-attr]

    def machines(self, role: str) -> list[folders.Record]:
        return [
            record for _, record in folders.running(Home()) if (record.pid, record.role) == (self.pid, role)
        ]

    def snapshots(self) -> list[names.Entry]:
        with Store(Home()) as store:
            return names.entries(store, self.scope)

    def __enter__(self) -> Running:
        return self

    def __exit__(self, *exception: object) -> None:
        self.client.stop_channels()
        began = time.perf_counter()
        self.manager.shutdown_kernel()
        self.shutdown_seconds = time.perf_counter() - began
        if self.scope:
            with Store(Home()) as store:
                names.drop_scope(store, self.scope)


def settle(seconds: float = 0.3) -> None:
    """Let work that follows a reply end, as it would while a person reads, so that it blurs no other figure."""
    os.sync()
    for _ in range(100):
        before = _busy_ticks()
        time.sleep(seconds / 3)
        if _busy_ticks() - before <= 2:
            break


def _busy_ticks() -> int:
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    return user + nice + system
