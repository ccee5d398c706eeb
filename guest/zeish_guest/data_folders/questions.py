"""Questions to the host about its data folders. They hold no state there, so they outlast a restore."""

from __future__ import annotations

import errno
import itertools
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from zeish_guest.sandboxd.calls import Call, Ended

Heard = Callable[[dict[str, Any], memoryview], None]
"""Takes an answer and its bytes. One that failed has an `errno`."""
NOTHING = memoryview(b"")


class Questions:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[int, tuple[dict[str, Any], Heard]] = {}
        self._numbers = itertools.count()
        self._call: Call | None = None
        self._served = False

    def ask(self, heard: Heard, **question: Any) -> None:
        with self._lock:
            number = question["id"] = next(self._numbers)
            self._open[number], call = (question, heard), self._call
        if not self._served:
            self.expect_host(False)
        elif call:
            with suppress(Ended):  # the next host is asked again
                call.send(question)

    def expect_host(self, served: bool) -> None:
        """A file may still be open in a machine that has woken with no data folders."""
        self._served = served
        if not served:
            with self._lock:
                refused, self._open = self._open, {}
            for _, heard in refused.values():
                heard({"errno": errno.EACCES}, NOTHING)

    def serve(self, call: Call) -> None:
        with self._lock:
            self._call, waiting = call, list(self._open.values())
        for question, _ in waiting:
            call.send(question)
        while True:
            answer, blobs = call.receive_uncopied()
            with self._lock:
                asked = self._open.pop(answer["id"], None)
            if asked:
                asked[1](answer, blobs[0] if blobs else NOTHING)


questions = Questions()
