"""Process 1: finishes the initramfs's boot, and becomes sandboxd.

Linux gives process 1 no signal that it has no handler for, not even SIGKILL, and never picks it when memory
runs out. So nothing that a user aims at their own processes can end sandboxd.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import pkgutil
import signal
import sys
import traceback

from zeish_guest import linux, local, services, system
from zeish_guest.sandboxd import daemon, processes

_TUNING = {
    # Background work on memory dirties pages that a snapshot would then have to store.
    "/proc/sys/vm/compaction_proactiveness": "0",
    "/proc/sys/vm/stat_interval": "60",
    "/sys/kernel/mm/transparent_hugepage/khugepaged/scan_sleep_millisecs": "86400000",
    "/proc/sys/kernel/hung_task_timeout_secs": "0",
    "/proc/sys/kernel/watchdog": "0",
    "/proc/self/oom_score_adj": "-1000",
}
_CPU_LISTS = 16 << 20
"""Linux keeps freed pages on a list for each CPU, by default up to an eighth of all. They don't show as free."""


def _prepare() -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    fraction = {"/proc/sys/vm/percpu_pagelist_high_fraction": str(max(8, memory // _CPU_LISTS))}
    for path, value in (_TUNING | fraction).items():
        with contextlib.suppress(OSError), open(path, "w") as file:
            file.write(value)
    system.prepare()


def _start_memory_guard() -> None:
    """It has a process of its own, since a thread of sandboxd that is stuck for memory may hold the GIL."""

    def ended(code: int) -> None:
        if code < 0:  # such as by `pkill -f python`
            with contextlib.suppress(OSError):
                _start_memory_guard()

    processes.spawn_helper([sys.executable, "-S", *local.entry_point("memory_guard")], ended)


def main() -> None:
    try:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        linux.set_name("sandboxd")
        _prepare()
        os.nice(-15)
        _start_memory_guard()
        processes.start_reaping()
        for module in pkgutil.iter_modules(services.__path__):
            importlib.import_module(f"{services.__name__}.{module.name}")
        daemon.serve()
    except BaseException:
        traceback.print_exc()
    # Linux panics when process 1 ends, which ends the VMM and so tells the host.
    print("zeish: sandboxd ended", flush=True)
    os.sync()
    os._exit(1)
