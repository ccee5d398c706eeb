"""A real Ray cluster in a network namespace that has only loopback. The benchmark uses it too."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.home import Home
from zeish_kernel.images import catalog

ADDRESS = "127.0.0.1:6379"
ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray then takes loopback for its own address, and doesn't look for a route out to find one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    # Compiling Ray anew in each of its processes overruns its start-up deadlines.
    "PYTHONDONTWRITEBYTECODE": "",
    "RAY_agent_register_timeout_ms": str(int(patience(60_000))),
    "RAY_worker_register_timeout_seconds": str(int(patience(60))),
    # Its workers' clones would otherwise run at a lower priority than local ones.
    "RAY_worker_niceness": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_metrics_collection": "0",
}
_TIED = ["setpriv", "--pdeathsig", "KILL"]
# `ray start` needs that variable on to add a node, and then looks for a route out even when given an address.
_RAY = """
import os
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
from ray._private import services
from ray.scripts import scripts
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
services.get_node_ip_address = lambda address=None: "127.0.0.1"
scripts.main()
"""
_RAY_START = [sys.executable, "-P", "-c", _RAY, "start", "--block", "--disable-usage-stats"]
_LOOPBACK_UP = "import pyroute2; pyroute2.IPRoute().link('set', index=1, state='up')"


def until(condition, seconds=60):
    deadline = time.monotonic() + patience(seconds)
    while not (found := condition()):
        assert time.monotonic() < deadline, f"{condition} never held"
        time.sleep(0.1)
    return found


def seed(home, image):
    """Give a home an image, as if it had been sent. Were it linked, each home's use would make the other verify it."""
    files = home.folder("images", "files")
    shutil.copy(image.root.with_suffix(".json"), files)
    shutil.copy(image.root, files)
    assert catalog.by_id(home, image.id)


class Cluster:
    def __init__(self, folder: Path):
        """`folder` gets the nodes' homes. Ray's own folder is apart, as its sockets need a short path."""
        self.folder = folder
        self.nodes = {}
        self._starts = 0
        self._temp = Path("/tmp") / f"zeish-ray-{os.urandom(4).hex()}"
        root = os.geteuid() == 0
        unshare = ["unshare", "--net", *([] if root else ["--map-root-user"])]
        self._namespace = subprocess.Popen(
            [*unshare, "sh", "-c", '"$0" -c "$1" && echo up && exec cat', sys.executable, _LOOPBACK_UP],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._namespace.stdout.readline() == b"up\n", "no network namespace can be made here"
        user = [] if root else ["--user", "--preserve-credentials"]
        self.enter = ["nsenter", "--target", str(self._namespace.pid), "--net", *user]
        """Runs a command where it can reach the cluster."""
        self.env = {**ENV, "ZEISH_RAY_ADDRESS": ADDRESS, "RAY_TMPDIR": str(self._temp)}
        self.env["RAY_AUTH_TOKEN"] = os.urandom(32).hex()

    def home(self, name):
        return Home(self.folder / name)

    def settings_file(self, name):
        return self.folder / f"{name}-user" / "zeish" / "zeish.toml"

    def start(self, name, cpus, **env):
        """The first node is the head."""
        self._starts += 1
        low = 20_000 + 1000 * self._starts
        role = [f"--address={ADDRESS}"] if self.nodes else ["--head", "--include-dashboard=false"]
        options = [
            f"--num-cpus={cpus}",
            "--num-gpus=0",
            f"--memory={4 << 30}",
            f"--object-store-memory={200 << 20}",
        ]
        options += [
            f"--min-worker-port={low}",
            f"--max-worker-port={low + 999}",
            "--node-ip-address=127.0.0.1",
        ]
        # Left to choose these, Ray gives its agents a few seconds to do so, which a busy host overruns.
        agents = "dashboard-agent-listen", "dashboard-agent-grpc", "runtime-env-agent", "metrics-export"
        options += [f"--{agent}-port={low // 10 + n}" for n, agent in enumerate(agents)]
        user = self.folder / f"{name}-user"
        self.settings_file(name).parent.mkdir(parents=True, exist_ok=True)
        # Without this file the head asks cloud metadata addresses where it is, even with reporting off.
        (user / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        own = {"HOME": user, "XDG_CONFIG_HOME": user, "ZEISH_HOME": self.folder / name, "ZEISH_VMM": ""}
        log = self.folder / f"{name}.log"
        with log.open("wb") as output:
            process = self.nodes[name] = subprocess.Popen(
                [*self.enter, *_TIED, *_RAY_START, *role, *options, f"--node-name={name}"],
                env={**os.environ, **self.env, **own, "PYTHONUNBUFFERED": "1", **env},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        until(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None, 120)
        assert process.poll() is None, log.read_text()

    def kill(self, name):
        """SIGKILL a node's Ray processes and its VMs, as a power cut would."""
        process = self.nodes.pop(name)
        if process.poll() is None:
            for doomed in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    doomed.kill()
        process.wait()

    def _inside(self):
        """Whatever still runs in this cluster's own namespace."""
        ours, found = os.readlink(f"/proc/{self._namespace.pid}/ns/net"), []
        for pid in set(psutil.pids()) - {self._namespace.pid}:
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/ns/net") == ours:
                    found.append(pid)
        return found

    def stop(self):
        for name in reversed(list(self.nodes)):
            self.kill(name)
        try:
            for pid in self._inside():  # clean-up processes, and the agents of a node that crashed
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            until(lambda: not self._inside(), 10)
        finally:
            self._namespace.communicate()
            shutil.rmtree(self._temp, ignore_errors=True)
            shutil.rmtree(self.folder, ignore_errors=True)
