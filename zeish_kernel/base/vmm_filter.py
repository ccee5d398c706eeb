"""The system call filter that a VMM starts under. Each VMM adds its own."""

import errno
import os
from itertools import chain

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
# What namespaces would keep from it, and Landlock doesn't.
_OUTSIDE = {
    "modes": (90, 91, 268, 452),
    "owners": (92, 93, 94, 260),
    "times": (132, 235, 261, 280),
    "attributes": (*range(188, 200), *range(463, 467), 469),
    "watches": (253, 294, 300),
    "System V and POSIX IPC": (29, 30, 31, *range(64, 72), 220, 240, 241),
}
_OPEN, _CLONE, _PRCTL, _OPENAT, _USERFAULTFD = 2, 56, 157, 257, 323
_SOCKET, _CONNECT, _SOCKETPAIR = 41, 42, 53
_IOCTL, _PRLIMIT, _SET_FILE_FLAGS = 16, 302, (0x40086602, 0x401C5820)
_AF_UNIX, _SOCK_DGRAM, _PR_SET_PDEATHSIG, _CLONE_NEWUSER = 1, 2, 1, 0x10000000


def program(*, create_gives_stdin: bool = False, namespaces: bool = True, sockets: bool = False) -> bytes:
    """With `create_gives_stdin`, opening with exactly O_RDWR|O_CREAT|O_EXCL does nothing and returns 0.

    Without `namespaces` it can connect to nothing, unless `sockets` leaves it all of those.
    """
    forbidden = answer(errno.EPERM)
    rules = by_number(_HIDDEN.values(), ABSENT) + by_number(_FORBIDDEN.values(), forbidden)
    # The host traces a VMM to make this call in it: see `vmm/pages/userfault.py`.
    rules += by_number([_USERFAULTFD], ONLY_IF_TRACED)
    if not namespaces:
        rules += by_number(chain(*_OUTSIDE.values()), forbidden)
        rules += by_argument(_PRLIMIT, 0, EQUAL, 0, ALLOW, forbidden)
        for request in _SET_FILE_FLAGS:
            rules += by_argument(_IOCTL, 1, EQUAL, request, forbidden)
    if not (namespaces or sockets):
        # The user's own sockets, such as the session's bus, would run anything. A datagram needs no `connect`.
        rules += by_number([_CONNECT], forbidden)
        for call in (_SOCKET, _SOCKETPAIR):
            rules += by_argument(call, 1, ANY_BIT, _SOCK_DGRAM, forbidden)
    if not sockets:
        rules += by_argument(_SOCKET, 0, EQUAL, _AF_UNIX, ALLOW, answer(errno.EAFNOSUPPORT))
    rules += by_argument(_CLONE, 0, ANY_BIT, _CLONE_NEWUSER, forbidden, ALLOW)
    rules += by_argument(_PRCTL, 0, EQUAL, _PR_SET_PDEATHSIG, forbidden, ALLOW)
    if create_gives_stdin:
        for call, flags in ((_OPEN, 1), (_OPENAT, 2)):
            rules += by_argument(call, flags, EQUAL, os.O_RDWR | os.O_CREAT | os.O_EXCL, answer(0), ALLOW)
    return assemble(rules)
