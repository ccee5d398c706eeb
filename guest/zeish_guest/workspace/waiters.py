"""The processes that are blocked until the host sends a file or a folder."""

from __future__ import annotations

import errno
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass

from zeish_guest.sandboxd.calls import Call


@dataclass(eq=False)
class Waiter:
    key: str
    """A placeholder's inode number, or a gate's path with a slash after it."""
    source: list[str]
    """A placeholder's path and version on the host."""
    pid: int
    answer: Callable[[int], None]
    """Lets the process go on, with an errno or 0."""
    told: Call | None = None

    def interrupted(self) -> bool:
        """Linux ends these waits only for a fatal signal, and Python's SIGINT isn't one."""
        try:
            with open(f"/proc/{self.pid}/status") as status:
                masks = [int(line.split()[1], 16) for line in status if line[:6] in ("SigPnd", "ShdPnd")]
        except OSError:
            return True
        return any(mask >> (signal.SIGINT - 1) & 1 for mask in masks)


class Waiters:
    """Those of one tree."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: list[Waiter] = []
        self._served = True

    def add(self, waiter: Waiter) -> None:
        with self._changed:
            self._waiting.append(waiter)
            self._changed.notify_all()
            self.expect_host(self._served)

    def expect_host(self, served: bool) -> None:
        """A machine woken with no workspace gets nothing more, and an error is better than a hang."""
        self._served = served
        if not served:
            self._release(lambda waiter: True, errno.EIO)

    def wanted(self, key: str) -> bool:
        with self._changed:
            return any(waiter.key == key for waiter in self._waiting)

    def release(self, key: str, error: int = 0) -> None:
        self._release(lambda waiter: waiter.key == key, error)

    def _release(self, chosen: Callable[[Waiter], bool], error: int) -> None:
        with self._changed:
            for waiter in list(filter(chosen, self._waiting)):
                self._waiting.remove(waiter)
                waiter.answer(error)

    def report(self, call: Call) -> None:
        """Tell the host of each waiter, also those that an earlier machine's host had heard of."""
        with self._changed:
            self._changed.notify_all()  # an earlier call's thread can now end
        while not call.ended:
            with self._changed:
                news = [waiter for waiter in self._waiting if waiter.told is not call]
                if not news and not self._changed.wait(0.25 if self._waiting else None):
                    self._release(Waiter.interrupted, errno.EINTR)
            for waiter in news:
                call.send({"key": waiter.key, "source": waiter.source})
                waiter.told = call
