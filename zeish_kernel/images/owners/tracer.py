"""Runs a program, and follows every process that comes of it until the last has ended."""

import os
import signal
from contextlib import suppress

from zeish_kernel.images.owners.calls import Calls, Then
from zeish_kernel.images.owners.identity import Identity
from zeish_kernel.images.owners.table import Owners
from zeish_kernel.images.owners.thread import CONTINUE, LISTEN, SEIZE, TO_EXIT, Thread, status

_FORK, _VFORK, _CLONE, _EXEC, _SECCOMP, _STOP = 1, 2, 3, 4, 7, 128
_MARK_CALLS, _KILL_AT_EXIT = 1, 1 << 20
_OPTIONS = _MARK_CALLS | _KILL_AT_EXIT | sum(1 << event for event in (_FORK, _VFORK, _CLONE, _EXEC, _SECCOMP))
_AFTER_A_CALL = signal.SIGTRAP | 0x80
_ALL_THREADS = 0x40000000


def run(argv: list[str], identity: Identity, owners: Owners) -> int:
    """Returns its exit status, with `owners` brought up to date. Only calls that its own filter names are stopped."""
    wait, go = os.pipe()
    if not (pid := os.fork()):
        try:
            os.close(go)
            if os.read(wait, 1):
                for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                    signal.signal(ignored_by_python, signal.SIG_DFL)
                os.execv(argv[0], argv)
        finally:
            os._exit(127)
    first = Thread(pid, identity)
    first.trace(SEIZE, _OPTIONS)
    os.write(go, b".")
    return _Tracer(first, owners).follow()


def _news() -> list[tuple[int, int]]:
    """Of all the threads that wait, so that a busy one can't starve the rest. Empty once none is left."""
    news = []
    with suppress(ChildProcessError):
        news.append(os.waitpid(-1, _ALL_THREADS))
        while (more := os.waitpid(-1, _ALL_THREADS | os.WNOHANG))[0]:
            news.append(more)
    return news


class _Tracer:
    def __init__(self, first: Thread, owners: Owners) -> None:
        self._first = first.id
        self._threads = {first.id: first}
        self._calls = Calls(owners, self._threads)
        self._waiting: dict[int, Then] = {}
        self._early: set[int] = set()

    def follow(self) -> int:
        code = None
        while news := _news():
            for id, state in news:
                if os.WIFSTOPPED(state):
                    with suppress(ProcessLookupError, FileNotFoundError):  # it was killed meanwhile
                        self._resume(self._threads.get(id) or self._meet(id), state >> 16, os.WSTOPSIG(state))
                else:
                    self._threads.pop(id, None)
                    if id == self._first and code is None:
                        code = os.waitstatus_to_exitcode(state)
        return code or 0

    def _meet(self, id: int) -> Thread:
        """A new thread that has stopped before its parent, which therefore still has the same ids."""
        self._early.add(id)
        fields = status(id)
        parent = self._threads.get(int(fields["PPid" if int(fields["Tgid"][0]) == id else "Tgid"][0]))
        return self._threads.setdefault(id, Thread(id, parent.identity if parent else Identity()))

    def _resume(self, thread: Thread, event: int, number: int) -> None:
        if event == _SECCOMP:
            thread.trace(TO_EXIT if self._enter(thread) else CONTINUE)
        elif number == _AFTER_A_CALL:
            self._leave(thread)
            thread.trace(CONTINUE)
        elif event == _STOP:
            thread.trace(CONTINUE if number == signal.SIGTRAP else LISTEN)
        elif event == _EXEC:
            if (former := thread.event_message()) != thread.id:
                self._threads.pop(former, None)
            with suppress(OSError):
                self._calls.after_exec(thread)
            thread.trace(CONTINUE)
        elif event:
            child = thread.event_message()
            if child in self._early:
                self._early.remove(child)
            else:
                self._threads[child] = Thread(child, thread.identity)
            thread.trace(CONTINUE)
        else:
            thread.trace(CONTINUE, number)

    def _enter(self, thread: Thread) -> bool:
        """Returns whether the call's result is wanted."""
        number, args = thread.call()
        handler = self._calls.handlers.get(number)
        try:
            outcome = handler(thread, args) if handler else None
        except OSError as error:
            outcome = -(error.errno or 1)
        if callable(outcome):
            self._waiting[thread.id] = outcome
        elif outcome is not None:
            thread.answer(outcome)
        return callable(outcome)

    def _leave(self, thread: Thread) -> None:
        then, result = self._waiting.pop(thread.id), thread.result()
        if result >= 0:
            with suppress(OSError):  # another thread has taken away what it made
                then(result)
