"""`zeish doctor --test`: real work on this host's machines, checked and timed beside a local kernel."""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import select
import socket
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from zeish_kernel import kernelspec, settings
from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import Progress
from zeish_kernel.base.stamps import boot_id
from zeish_kernel.cli.timed_kernel import TimedKernel, launch
from zeish_kernel.errors import MachineError, ZeishError
from zeish_kernel.kernel import templates
from zeish_kernel.machine import folders
from zeish_kernel.runtime import Runtime
from zeish_kernel.store import names
from zeish_kernel.store.store import Store
from zeish_kernel.vmm.jail import support

_STATE = """
import os, random, subprocess, zlib
data = bytearray(random.randbytes(1 << 20) * 64)
open('/tmp/file', 'wb').write(data[: 1 << 20])
child = subprocess.Popen(['cat'], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
def state():
    with open('/tmp/file', 'rb') as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return zlib.crc32(data), zlib.crc32(file.read()), child.stdin.write(b'.'), child.stdout.read(1)
"""
_FORK = """%%fork 2
seen = state()
data[0] ^= 1; open('/tmp/file', 'w').write('a clone')
seen, os.urandom(8)
"""
_REACH = """
import contextlib, socket
for address in ('127.0.0.1', '198.19.254.129', '198.19.254.2'):
    with contextlib.suppress(OSError):
        socket.create_connection((address, {port}), 10).close()
"""


@dataclass
class Result:
    name: str
    ok: bool = True
    seconds: float | None = None
    local_seconds: float | None = None
    """The same on an ipykernel of this host, if one is installed and can do it."""
    detail: str = ""
    """Why it failed."""


def _cell(kernel: TimedKernel) -> float:
    return statistics.median(kernel.run("1") for _ in range(9))


def _loop(kernel: TimedKernel) -> float:
    return kernel.run("sum(n * n for n in range(1_000_000))")


_EVERY_KERNEL: dict[str, Callable[[TimedKernel], float]] = {
    "Start": lambda kernel: kernel.start_seconds,
    "A cell": _cell,
    "A Python loop": _loop,
}


def _require(held: bool, otherwise: str) -> None:
    if not held:
        raise MachineError(otherwise)


def _snapshot(kernel: TimedKernel) -> float:
    kernel.run(_STATE)
    return kernel.run("%snapshot first")


def _next_snapshot(kernel: TimedKernel) -> float:
    kernel.run("data[5] ^= 1")
    return kernel.run("%snapshot second")


def _restore(kernel: TimedKernel) -> float:
    saved = kernel.value("state()")
    kernel.run("data.reverse(); os.remove('/tmp/file'); child.kill()")
    seconds = kernel.run("%restore second") + kernel.run("pass")
    _require(kernel.value("state()") == saved, "Memory, a file or a process didn't come back as it was")
    return seconds


def _fork(kernel: TimedKernel) -> float:
    before, seconds = kernel.value("state()"), kernel.run(_FORK)
    (one, its_draw), (other, others_draw) = kernel.value("[run.value for run in forks]")
    _require(one == other == before, "A clone didn't begin with its parent's state")
    _require(kernel.value("state()") == before, "A clone changed its parent")
    _require(its_draw != others_draw, "Two clones drew the same random bytes")
    return seconds


def _isolation(kernel: TimedKernel, secret: str) -> None:
    its_boot = kernel.value("open('/proc/sys/kernel/random/boot_id').read().strip()")
    _require(its_boot != boot_id(), "The kernel runs on the host's own Linux")
    _require(
        secret not in kernel.value("repr(__import__('os').environ)"), "The guest has the host's variables"
    )
    with tempfile.NamedTemporaryFile() as file:
        _require(
            not kernel.value(f"__import__('os').path.exists({file.name!r})"),
            "The guest sees the host's files",
        )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        kernel.run(_REACH.format(port=listener.getsockname()[1]))
        _require(
            not select.select([listener], [], [], 0)[0], "The guest reached a port on the host's loopback"
        )


def _jail(kernel: TimedKernel, home: Home) -> None:
    if lack := support.find().no_jail:
        raise MachineError(f"The VMM has no jail, because {lack.cause}. {lack.cure}")
    ours = (
        record for _, record in folders.running(home) if record.pid == kernel.pid and record.role == "kernel"
    )
    process = Path(f"/proc/{max(ours, key=lambda record: record.started).vmm_pid}")
    for kind in () if support.find().no_namespaces else ("user", "mnt", "net", "pid"):
        shared = os.readlink(process / "ns" / kind) == os.readlink(f"/proc/self/ns/{kind}")
        _require(not shared, f"The VMM runs in this user's own {kind} namespace")
    _require("Seccomp:\t2" in (process / "status").read_text(), "The VMM has no system call filter")


def _attempt(name: str, check: Callable[[TimedKernel], float | None], kernel: TimedKernel) -> Result:
    try:
        return Result(name, seconds=check(kernel))
    except ZeishError as error:
        return Result(name, ok=False, detail=error.summary)
    except (OSError, ValueError, TypeError) as error:  # an answer that makes no sense
        return Result(name, ok=False, detail=repr(error)[:400])


def _in_a_machine(home: Home, progress: Progress) -> Iterator[Result]:
    scope, secret = f"doctor-{secrets.token_hex(8)}", secrets.token_hex(8)
    env = {name: value for name, value in os.environ.items() if name != "ZEISH_API_URL"}
    chosen = settings.load(Path.cwd())
    own = {
        "snapshot_scope": scope,
        "workspace": "none",
        "autosnapshot": "off",
        "magics": "true",
    }
    env |= {"A_SECRET": secret, **{f"ZEISH_{name.upper()}": value for name, value in own.items()}}
    checks: dict[str, Callable[[TimedKernel], float | None]] = {
        **_EVERY_KERNEL,
        "Snapshot, holding 64 MiB": _snapshot,
        "The next snapshot": _next_snapshot,
        "Restore": _restore,
        "Fork of 2": _fork,
        "Isolation": lambda kernel: _isolation(kernel, secret),
        "Jail": lambda kernel: _jail(kernel, home),
    }
    with Store(home) as store:
        try:
            # What is built only once stays out of the times.
            asyncio.run(templates.template(Runtime(store, chosen, Path.cwd(), progress=progress)))
            progress("Testing: Start")
            with launch(kernelspec.spec("zeish", {}), env, Path.cwd()) as kernel:
                for name, check in checks.items():
                    progress(f"Testing: {name}")
                    yield _attempt(name, check, kernel)
        except ZeishError as error:
            yield Result("Start", ok=False, detail=error.summary)
        finally:
            names.drop_scope(store, scope)


def _local_times() -> dict[str, float]:
    spec = {
        "argv": [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"],
        "display_name": "local",
    }
    if find_spec("ipykernel"):
        with contextlib.suppress(ZeishError), launch(spec, dict(os.environ)) as kernel:
            return {name: check(kernel) for name, check in _EVERY_KERNEL.items()}
    return {}


def run(home: Home, progress: Progress) -> list[Result]:
    results = list(_in_a_machine(home, progress))
    progress("Timing a local kernel")
    local = _local_times()
    for result in results:
        result.local_seconds = local.get(result.name)
    return results


def table(results: list[Result]) -> Iterator[str]:
    def shown(seconds: float | None) -> str:
        return "" if seconds is None else f"{seconds * 1000:,.0f} ms"

    width = max(len(result.name) for result in results)
    yield f"{'':4}  {'Test':{width}}  {'zeish':>10}  {'local':>10}"
    for result in results:
        times = f"{shown(result.seconds):>10}  {shown(result.local_seconds):>10}"
        yield f"{'ok' if result.ok else 'FAIL':4}  {result.name:{width}}  {result.detail or times}".rstrip()
    if not find_spec("ipykernel"):
        yield "Install ipykernel to see a local kernel's times."
