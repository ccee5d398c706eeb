"""The system call filter that a VMM starts under. Each VMM adds its own."""

import errno
import os

from zeish_kernel.base.seccomp import (
    ABSENT,
    ALLOW,
    ANY_BIT,
    EQUAL,
    ONLY_IF_TRACED,
    answer,
    assemble,
    by_argument,
    by_number,
)

# What would change the jail, look into another process, or reach a part of Linux that no VMM needs.
_HIDDEN = {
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


def program(*, create_gives_stdin: bool = False) -> bytes:
    """With `create_gives_stdin`, opening with exactly O_RDWR|O_CREAT|O_EXCL does nothing and returns 0."""
    forbidden = answer(errno.EPERM)
    rules = by_number(_HIDDEN.values(), ABSENT) + by_number(_FORBIDDEN.values(), forbidden)
    # The host traces a VMM to make this call in it: see `vmm/pages/userfault.py`.
    rules += by_number([_USERFAULTFD], ONLY_IF_TRACED)
    rules += by_argument(_SOCKET, 0, EQUAL, _AF_UNIX, ALLOW, answer(errno.EAFNOSUPPORT))
    rules += by_argument(_CLONE, 0, ANY_BIT, _CLONE_NEWUSER, forbidden, ALLOW)
    rules += by_argument(_PRCTL, 0, EQUAL, _PR_SET_PDEATHSIG, forbidden, ALLOW)
    if create_gives_stdin:
        for call, flags in ((_OPEN, 1), (_OPENAT, 2)):
            rules += by_argument(call, flags, EQUAL, os.O_RDWR | os.O_CREAT | os.O_EXCL, answer(0), ALLOW)
    return assemble(rules)
