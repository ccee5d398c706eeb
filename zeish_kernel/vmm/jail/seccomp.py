"""The system call filter that a VMM starts under, as classic BPF for x86-64. Each VMM adds its own."""

import errno
import os
import struct

Instruction = tuple[int, int, int, int]

# What would change the jail, look into another process, or reach a part of Linux that no VMM needs.
_ABSENT = {
    "ptrace": 101,
    "syslog": 103,
    "pivot_root": 155,
    "chroot": 161,
    "mount": 165,
    "umount2": 166,
    "add_key": 248,
    "request_key": 249,
    "keyctl": 250,
    "unshare": 272,
    "perf_event_open": 298,
    "open_by_handle_at": 304,
    "setns": 308,
    "process_vm_readv": 310,
    "process_vm_writev": 311,
    "bpf": 321,
    "io_uring_setup": 425,
    "open_tree": 428,
    "move_mount": 429,
    "fsopen": 430,
    "fspick": 433,
    # A filter can't read its flags. The C library falls back to `clone`.
    "clone3": 435,
    "pidfd_getfd": 438,
    "mount_setattr": 442,
}
# The host works in the VMM's folder too, and must meet no link or pipe there.
_FORBIDDEN = {"link": 86, "symlink": 88, "mknod": 133, "mknodat": 259, "linkat": 265, "symlinkat": 266}
_OPEN, _SOCKET, _CLONE, _PRCTL, _OPENAT, _USERFAULTFD = 2, 41, 56, 157, 257, 323
_AF_UNIX, _PR_SET_PDEATHSIG, _CLONE_NEWUSER = 1, 1, 0x10000000
_LOAD, _EQUAL, _AT_LEAST, _ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW: Instruction = (_RETURN, 0, 0, 0x7FFF0000)
_ONLY_IF_TRACED: Instruction = (_RETURN, 0, 0, 0x7FF00000)
"""Absent, except while the host traces the process: see `vmm/userfault.py`."""


def _answer(error: int) -> Instruction:
    return _RETURN, 0, 0, 0x00050000 | error


def _by_argument(
    call: int, index: int, test: int, value: int, yes: Instruction, no: Instruction
) -> list[Instruction]:
    return [(_EQUAL, 0, 4, call), (_LOAD, 0, 0, 16 + 8 * index), (test, 0, 1, value), yes, no]


def program(*, create_gives_stdin: bool = False) -> bytes:
    """With `create_gives_stdin`, opening with exactly O_RDWR|O_CREAT|O_EXCL does nothing and returns 0."""
    absent, forbidden = _answer(errno.ENOSYS), _answer(errno.EPERM)
    code = [(_LOAD, 0, 0, 4), (_EQUAL, 1, 0, 0xC000003E), absent]  # only x86-64's calls
    code += [(_LOAD, 0, 0, 0), (_AT_LEAST, 0, 1, 0x40000000), absent]  # and none of x32's
    for numbers, answer in ((_ABSENT, absent), (_FORBIDDEN, forbidden)):
        for number in numbers.values():
            code += [(_EQUAL, 0, 1, number), answer]
    code += [(_EQUAL, 0, 1, _USERFAULTFD), _ONLY_IF_TRACED]
    code += _by_argument(_SOCKET, 0, _EQUAL, _AF_UNIX, _ALLOW, _answer(errno.EAFNOSUPPORT))
    code += _by_argument(_CLONE, 0, _ANY_BIT, _CLONE_NEWUSER, forbidden, _ALLOW)
    code += _by_argument(_PRCTL, 0, _EQUAL, _PR_SET_PDEATHSIG, forbidden, _ALLOW)
    if create_gives_stdin:
        for call, flags in ((_OPEN, 1), (_OPENAT, 2)):
            code += _by_argument(call, flags, _EQUAL, os.O_RDWR | os.O_CREAT | os.O_EXCL, _answer(0), _ALLOW)
    return b"".join(struct.pack("<HBBI", *instruction) for instruction in [*code, _ALLOW])
