"""The system call filter for steps under bubblewrap. It also picks the calls that stop for the tracer of owners."""

import socket

from zeish_kernel.base.seccomp import (
    ABSENT,
    ALLOW,
    ANY_BIT,
    EQUAL,
    ONLY_IF_TRACED,
    assemble,
    by_argument,
    by_number,
)
from zeish_kernel.images.owners import calls

# No namespace hides the user's keyrings, and an install needs none of the rest.
_REFUSED = {
    "add_key": 248,
    "request_key": 249,
    "keyctl": 250,
    "perf_event_open": 298,
    "bpf": 321,
    "userfaultfd": 323,
    "io_uring_setup": 425,
    "openat2": 437,  # a filter can't see its flags, and programs fall back on openat
}
_SOCKET, _AF_VSOCK = 41, 40


def program(*, shows_owners: bool) -> bytes:
    rules = by_number(_REFUSED.values(), ABSENT)
    # A network namespace doesn't hold vsock in.
    rules += by_argument(_SOCKET, 0, EQUAL, _AF_VSOCK, ABSENT)
    for call, index, test, value in (
        (calls.OPEN, 1, ANY_BIT, calls.WRITING),
        (calls.OPENAT, 2, ANY_BIT, calls.WRITING),
        (calls.PRCTL, 0, EQUAL, calls.SET_KEEPCAPS),
        (calls.GETSOCKOPT, 2, EQUAL, socket.SO_PEERCRED),
    ):
        rules += by_argument(call, index, test, value, ONLY_IF_TRACED, ALLOW)
    traced = [call for call in calls.Calls({}, {}).handlers if shows_owners or call not in calls.STATS]
    return assemble(rules + by_number(traced, ONLY_IF_TRACED))
