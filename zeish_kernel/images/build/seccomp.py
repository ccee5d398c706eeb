"""The system call filter for steps under bubblewrap.

The namespace holds one user, so the kernel refuses to give a file or a process to any other, and
dpkg stops at that. The filter answers those calls with success, and does nothing.
"""

from zeish_kernel.base.seccomp import ABSENT, EQUAL, answer, assemble, by_argument, by_number

_PRETENDED = {
    "chown": 92,
    "fchown": 93,
    "lchown": 94,
    "fchownat": 260,
    "setuid": 105,
    "setgid": 106,
    "setreuid": 113,
    "setregid": 114,
    "setgroups": 116,
    "setresuid": 117,
    "setresgid": 119,
}
# No namespace hides the user's keyrings, and an install needs none of the rest.
_REFUSED = {
    "add_key": 248,
    "request_key": 249,
    "keyctl": 250,
    "perf_event_open": 298,
    "bpf": 321,
    "userfaultfd": 323,
    "io_uring_setup": 425,
}
_SOCKET, _AF_VSOCK = 41, 40


def program() -> bytes:
    rules = by_number(_PRETENDED.values(), answer(0)) + by_number(_REFUSED.values(), ABSENT)
    # A network namespace doesn't hold vsock in.
    return assemble(rules + by_argument(_SOCKET, 0, EQUAL, _AF_VSOCK, ABSENT))
