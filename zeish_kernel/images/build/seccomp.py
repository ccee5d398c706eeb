"""The system call filter for steps under bubblewrap, as classic BPF for x86-64.

The namespace holds one user, so the kernel refuses to give a file or a process to any other, and
dpkg stops at that. The filter answers those calls with success, and does nothing.
"""

import errno
import struct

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
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_X86_64, _X32_BIT = 0xC000003E, 0x40000000
_SOCKET, _AF_VSOCK = 41, 40


def program() -> bytes:
    absent = (_RETURN, 0, 0, _ERRNO | errno.ENOSYS)
    code = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, _X86_64), absent]
    code += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_BIT), absent]
    for number in _PRETENDED.values():
        code += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _ERRNO)]
    for number in _REFUSED.values():
        code += [(_IF_EQUAL, 0, 1, number), absent]
    # A network namespace doesn't hold vsock in.
    code += [(_IF_EQUAL, 0, 3, _SOCKET), (_LOAD, 0, 0, _FIRST_ARGUMENT), (_IF_EQUAL, 0, 1, _AF_VSOCK), absent]
    code += [(_RETURN, 0, 0, _ALLOW)]
    return b"".join(struct.pack("<HBBI", *instruction) for instruction in code)
