"""Threads that wait for work. Under emulation, starting one in a machine that has just woken is slow."""

from __future__ import annotations

import _thread
from collections.abc import Callable
from queue import SimpleQueue

_FOR_A_WAKE = 3
_STOCK = 6
"""Enough that a machine which has woken, and so has some at lasting calls, still has those."""
_MOST_IDLE = 8

Job = Callable[[], object]
_idle: list[SimpleQueue[Job]] = []


def run(job: Job) -> None:
    """Start a job at once, on a thread that has no other. Only sandboxd's loop may call this."""
    (_idle.pop() if _idle else _new()).put(job)


def stock() -> None:
    """Have threads ready in the snapshot that is about to be taken."""
    if len(_idle) < _FOR_A_WAKE:
        _idle.extend([_new() for _ in range(_STOCK - len(_idle))])


def _new() -> SimpleQueue[Job]:
    jobs: SimpleQueue[Job] = SimpleQueue()
    _thread.start_new_thread(_work, (jobs,))
    return jobs


def _work(jobs: SimpleQueue[Job]) -> None:
    while True:
        jobs.get()()
        if len(_idle) >= _MOST_IDLE:
            return
        _idle.append(jobs)
