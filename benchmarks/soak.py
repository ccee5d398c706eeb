"""Uses a server's sandboxes for a long time while it restarts, and fails if anything that was answered is lost.

Each restart sends SIGTERM to all of the server's processes, as systemd does by default.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import random
import signal
import socket
import subprocess
import time
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import psutil
import serving

from zeish_kernel import Sandbox, SandboxException, Volume

T = TypeVar("T")
TENANTS, SANDBOXES = ("red", "blue"), 2
counts: Counter[str] = Counter()


def answered(call: Callable[[], T]) -> T:
    """Only a lost connection is tried again. Any answer that is an error fails the run."""
    while True:
        try:
            return call()
        except SandboxException as error:
            if "can't be reached" not in str(error):
                raise
            counts["calls repeated"] += 1
            time.sleep(0.5)


class User:
    """Each step leaves its number in a variable, a file and a volume, and may be repeated."""

    def __init__(self, access: dict[str, Any], volume: Volume, seed: int) -> None:
        self._access, self._volume, self._random, self._seed = access, volume, random.Random(seed), seed
        self._box = Sandbox.create(timeout=0, volume_mounts={"/shared": volume}, **access)
        self._box.run_code("import os; seen = set()")
        self._job = self._box.commands.run("sleep 1d", background=True, timeout=0).pid
        self._steps = 0

    def work(self, end: float) -> None:
        while time.monotonic() < end:
            self._step(self._box, self._steps)
            self._steps += 1
            choice = self._random.choice([self._pause, self._fork, self._restore, *[self._nothing] * 9])
            choice()
            counts[choice.__name__.lstrip("_")] += 1
            answered(lambda: self._check(self._box))

    def _step(self, box: Sandbox, number: int) -> None:
        answered(lambda: box.run_code(f"seen.add({number})"))
        answered(lambda: box.files.write(f"/tmp/steps/{number}", str(number)))
        answered(
            lambda: box.commands.run(f"mkdir -p /shared/{self._seed}; touch /shared/{self._seed}/{number}")
        )
        counts["steps"] += 1

    def _check(self, box: Sandbox) -> None:
        run = box.run_code("len(seen), len(os.listdir('/tmp/steps'))")
        assert (run.text, run.logs.stderr) == (str((self._steps,) * 2), []), (run, self._steps)
        assert self._job in [job.pid for job in box.commands.list()]
        assert len(self._volume.list(f"/{self._seed}")) == self._steps

    def _nothing(self) -> None:
        time.sleep(self._random.random())

    def _pause(self) -> None:
        answered(self._box.pause)
        answered(self._box.connect)

    def _fork(self) -> None:
        (clone,) = answered(lambda: self._box.fork(timeout=300))
        answered(lambda: self._check(clone))
        answered(clone.kill)

    def _restore(self) -> None:
        saved = answered(self._box.create_snapshot).snapshot_id
        answered(lambda: self._box.run_code("seen.clear()"))
        answered(lambda: self._box.restore(saved))
        answered(lambda: Sandbox.delete_snapshot(saved, **self._access))

    def finish(self) -> None:
        self._check(self._box)
        self._box.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--vmm", default=os.environ.get("ZEISH_VMM", "auto"))
    args, name = parser.parse_args(), f"soak-{os.urandom(4).hex()}"
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", module="", message=".*emulation")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = "--vmm", args.vmm, "--name", name, "--port", str(port), "--pause-on-stop"
    add = [*serving.ZEISH, "keys", "add", "--name", name]
    keys = [subprocess.check_output([*add, tenant], text=True).strip() for tenant in TENANTS]
    end, peak, users, volumes, working = time.monotonic() + 60 * args.minutes, 0.0, [], [], []
    with ThreadPoolExecutor() as pool:
        while True:
            with serving.server(*flags) as (server, access):
                for key in keys * (not users):
                    own = {**access, "api_key": key}
                    volumes.append((volume := Volume.create("shared", **own), own))
                    for _ in range(SANDBOXES):
                        users.append(user := User(own, volume, len(users)))
                        working.append(pool.submit(user.work, end))
                time.sleep(random.uniform(5, 75))
                peak = max(peak, serving.peak_mib(server))
                for work in working:
                    if work.done() and (error := work.exception()):
                        print(f"Lost: {error!r}, after {dict(counts)}", flush=True)
                        server.terminate()
                        os._exit(1)  # the other users would wait for a server
                if all(work.done() for work in working):
                    for user in users:
                        user.finish()
                    for volume, own in volumes:
                        Volume.destroy(volume.volume_id, **own)
                    break
                for process in server.children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.send_signal(signal.SIGTERM)
            counts["restarts"] += 1
    subprocess.run([*serving.ZEISH, "check"], check=True, stderr=subprocess.DEVNULL)
    print(f"Nothing was lost: {dict(counts)}. The server's peak memory was {peak:.0f} MiB.")


if __name__ == "__main__":
    main()
