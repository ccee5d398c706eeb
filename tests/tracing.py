"""Makes the tracing of a process fail, in Linux itself where that can be done."""

import ctypes
import struct

from zeish_kernel.base import seccomp
from zeish_kernel.vmm.pages import tracee
from zeish_kernel.vmm.pages.tracee import Tracee, checked, libc

_PAUSE, _PTRACE = 34, 101
_NO_NEW_PRIVS, _SET_SECCOMP, _FILTER = 38, 22, 2


def forbid(monkeypatch, error):
    """As a container's filter does. Each tracing has a thread of its own, which alone gets the filter."""
    rules = seccomp.assemble(seccomp.by_number([_PTRACE], seccomp.answer(error)))
    held, buffer = Tracee.held, ctypes.create_string_buffer(rules)

    def filtered(pid, **options):
        checked(libc.prctl(_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
        checked(
            libc.prctl(_SET_SECCOMP, _FILTER, struct.pack("HP", len(rules) // 8, ctypes.addressof(buffer)))
        )
        return held(pid, **options)

    monkeypatch.setattr(Tracee, "held", filtered)


def hang(monkeypatch, number, *, interruptible=True):
    """The process makes a call that never returns in the place of this one. Returns a list of the times it has."""
    call, ask, hung = Tracee.call, Tracee._ask, []

    def hanging(self, asked, *arguments):
        if asked != number:
            return call(self, asked, *arguments)
        hung.append(asked)
        if not interruptible:
            self._ask = lambda request, *rest: request == tracee._INTERRUPT or ask(self, request, *rest)
        return call(self, _PAUSE)

    monkeypatch.setattr(Tracee, "call", hanging)
    monkeypatch.setattr(Tracee, "_has_hung", False)
    monkeypatch.setattr(tracee, "_STOP_SECONDS", 0.5)
    monkeypatch.setattr(tracee, "_KILL_SECONDS", 0.5)
    return hung
