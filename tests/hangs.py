"""Evidence for a test that has run out of time. Its traceback shows only an event loop that waits."""

import asyncio
import contextlib
import gc
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil


def evidence():
    """A report's sections: what each task waits for, and each running machine's console."""
    everything = gc.get_objects()

    def instances(kind):
        # `isinstance` would ask each lazy proxy for its class, and so wake it.
        return [found for found in everything if issubclass(type(found), kind)]

    waits = ["\n".join(_awaits(task.get_coro())) for task in instances(asyncio.Task) if not task.done()]
    yield "Waiting tasks", "\n\n".join(waits)
    if module := sys.modules.get("zeish_kernel.machine.machine"):
        for machine in instances(module.Machine):
            if not machine.died.done() and hasattr(getattr(machine, "driver", None), "process"):
                yield f"Console of {machine.role} {machine.id}", machine.driver.process.output
                link = machine.link
                names = [channel.name for channel in link.wire.channels.values()]
                yield f"Link of {machine.id}", f"{link._socket}, muted: {link.wire._mute}, open: {names}"


def _file_of(pid):
    return Path(tempfile.gettempdir(), f"zeish-evidence-{pid}")


def write_evidence():
    """In a relay: see `sitecustomize.py`."""
    _file_of(os.getpid()).write_text("\n\n".join(f"{title}\n{text}" for title, text in evidence()))


def evidence_of_relays():
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            has_hook = str(Path(__file__).parent) in child.environ().get("PYTHONPATH", "").split(":")
            if has_hook and "zeish_provisioner" in child.cmdline():
                child.send_signal(signal.SIGUSR1)
                file, deadline = _file_of(child.pid), time.monotonic() + 60
                while not (file.exists() and file.stat().st_size) and time.monotonic() < deadline:
                    time.sleep(0.2)
                yield f"Relay {child.pid}", file.read_text()
                file.unlink()


def _awaits(coroutine):
    while frame := getattr(coroutine, "cr_frame", None):
        yield f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_qualname}"
        coroutine = coroutine.cr_await
