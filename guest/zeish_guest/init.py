"""Process 1: finishes the initramfs's boot, starts sandboxd and the memory guard, and reaps orphans."""

from __future__ import annotations

import contextlib
import fcntl
import importlib
import os
import pkgutil
import socket
import struct

from zeish_guest import memory_guard, services

_SIOCSIFFLAGS = 0x8914
_UP_AND_RUNNING = 0x41
_TUNING = {
    # Background work on memory dirties pages that a snapshot would then have to store.
    "/proc/sys/vm/compaction_proactiveness": "0",
    "/proc/sys/vm/stat_interval": "60",
    "/sys/kernel/mm/transparent_hugepage/khugepaged/scan_sleep_millisecs": "86400000",
    "/proc/sys/kernel/hung_task_timeout_secs": "0",
    "/proc/sys/kernel/watchdog": "0",
    "/proc/sys/kernel/hostname": "zeish",
    "/proc/self/oom_score_adj": "-1000",
}


def _prepare() -> None:
    for path, value in _TUNING.items():
        with contextlib.suppress(OSError), open(path, "w") as file:
            file.write(value)
    for name, target in (("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")):
        os.symlink(f"/proc/self/fd{target}", f"/dev/{name}")
    with socket.socket() as probe:
        fcntl.ioctl(probe, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _UP_AND_RUNNING))
    for folder in ("/etc", "/root", "/home/user", "/tmp"):
        os.makedirs(folder, exist_ok=True)
    os.chmod("/tmp", 0o1777)
    with contextlib.suppress(OSError), open("/etc/hosts", "a+") as hosts:
        hosts.seek(0)
        if "zeish" not in hosts.read():
            hosts.write("127.0.0.1 localhost zeish\n::1 localhost\n")


def main() -> None:
    _prepare()
    sandboxd = os.fork()
    if not sandboxd:
        from zeish_guest.sandboxd.daemon import serve

        for module in pkgutil.iter_modules(services.__path__):
            importlib.import_module(f"{services.__name__}.{module.name}")
        os.nice(-15)
        serve()
    memory_guard.start()
    while os.wait()[0] != sandboxd:
        pass
    # Linux panics when process 1 ends, which ends the VMM and so tells the host.
    print("zeish: sandboxd ended", flush=True)
    os.sync()
