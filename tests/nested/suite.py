"""Runs the tests of a driver that needs KVM: on this host's KVM if that works, else nested."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from nested import CHECKOUT, PYTHONPATH, binary, wheel
from nested.host import NestedHost
from zeish_kernel.base import kvm
from zeish_kernel.base.home import Home

FOLDERS = ("tests/drivers", "tests/nested/inside")
ENVIRONMENT = {"ZEISH_PRELOAD": "false", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
# Under emulation the other installed plugins would take minutes to import.
PYTEST = (
    *(sys.executable, "-m", "pytest", "-p", "pytest_asyncio.plugin", "-p", "pytest_timeout"),
    *("-p", "no:cacheprovider"),
)
TEST_SECONDS = 900


@dataclass(frozen=True)
class Result:
    outcome: str
    """`passed`, `failed` or `skipped`."""
    detail: str = ""


def collect(vmm: str, marks: str = "") -> list[str]:
    """The inner tests' ids. Collecting here also compiles their rewritten assertions for the nested host."""
    done = subprocess.run(
        [*PYTEST, "--collect-only", "-q", "-m", marks, *FOLDERS],
        cwd=CHECKOUT,
        env=_environment(vmm),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"The tests for {vmm} can't be collected:\n{done.stdout}{done.stderr}")
    return [line for line in done.stdout.partition("\n\n")[0].splitlines() if "::" in line]


def run(vmm: str, ids: Sequence[str], home: Home, show: Callable[[bytes], object]) -> dict[str, Result]:
    """A result for every id. A test that never reported has failed."""
    argv = [*PYTEST, "-p", "nested.record", "-v", "--durations=10", f"--timeout={TEST_SECONDS}", *ids]
    output = bytearray()

    def keep(chunk: bytes) -> None:
        output.extend(chunk)
        show(chunk)

    wheel.build()
    if obstacle := kvm.obstacle():
        keep(f"{vmm} runs in the nested host, because {obstacle.cause}.\n".encode())
        record = _run_nested(vmm, argv, home, keep)
    else:
        keep(f"{vmm} runs on this host's KVM.\n".encode())
        record = _run_here(vmm, argv, home, keep)
    missing = Result(
        "failed", f"The test never finished. The run ends:\n{output[-4000:].decode(errors='replace')}"
    )
    results = read(record.splitlines())
    return {id: results.get(id, missing) for id in ids}


def read(record: Iterable[bytes]) -> dict[str, Result]:
    """Fold each test's phases into one result. A failure in any phase decides."""
    results: dict[str, Result] = {}
    for entry in map(json.loads, record):
        earlier = results.get(entry["id"], Result("passed"))
        if entry["outcome"] == "failed" and earlier.outcome != "failed":
            results[entry["id"]] = Result("failed", entry["detail"])
        elif earlier.outcome == "passed" and (entry["phase"] == "call" or entry["outcome"] == "skipped"):
            results[entry["id"]] = Result(entry["outcome"], entry["detail"])
    return results


def _run_here(vmm: str, argv: list[str], home: Home, show: Callable[[bytes], object]) -> bytes:
    environment = {**_environment(vmm), "ZEISH_TEST_HOME": str(home.path)}
    with tempfile.NamedTemporaryFile() as record, tempfile.TemporaryDirectory() as programs:
        for name, program in binary.named().items():
            os.symlink(program, f"{programs}/{name}")
        environment["PATH"] = os.pathsep.join([programs, environment["PATH"]])
        argv = [*argv, f"--record={record.name}"]
        with subprocess.Popen(
            argv, cwd=CHECKOUT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as inner:
            while chunk := inner.stdout.read1():
                show(chunk)
        return record.read()


def _run_nested(vmm: str, argv: list[str], home: Home, show: Callable[[bytes], object]) -> bytes:
    record, host = bytearray(), NestedHost(vmm)
    path = f"/disk/tmp/record-{os.urandom(8).hex()}"
    with contextlib.nullcontext() if host.is_up() else host.running(home):
        host.run([*argv, f"--record={path}"], show, env=ENVIRONMENT, silence=TEST_SECONDS + 300)
        host.run(["sh", "-c", f"cat {path} 2> /dev/null"], record.extend, silence=60)
    return bytes(record)


def _environment(vmm: str) -> dict[str, str]:
    outer = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return {**outer, **ENVIRONMENT, "PYTHONPATH": PYTHONPATH, "ZEISH_VMM": vmm}
