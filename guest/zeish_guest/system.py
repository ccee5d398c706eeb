"""What a distribution's init sets up, and programs take for granted."""

from __future__ import annotations

import contextlib
import fcntl
import os
import resource
import socket
import struct

_HOSTNAME = "zeish"
_SIOCSIFFLAGS = 0x8914
_UP_AND_RUNNING = 0x41
_OPEN_FILES = 1 << 16, 1 << 20
"""The soft limit is lower, as some programs close every descriptor up to it."""
_SETTINGS = {
    "kernel/hostname": _HOSTNAME,
    "fs/inotify/max_user_watches": "524288",
    "fs/inotify/max_user_instances": "1024",
    "net/ipv4/ping_group_range": "0 2147483647",
    "vm/max_map_count": "1048576",
}
_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/etc/mtab": "../proc/self/mounts",
}
_FILES = {
    "/etc/hostname": _HOSTNAME,
    # A login shell's /etc/profile replaces the PATH of the image, and of `envs`.
    "/etc/profile.d/00-zeish.sh": "PATH=${ZEISH_PATH:-$PATH}; unset ZEISH_PATH",
}
_MODES = {"/tmp": 0o1777, "/var/tmp": 0o1777, "/run/lock": 0o1777, "/dev/fuse": 0o666}


def prepare() -> None:
    """A full disk, or what the user did to it before this boot, must not stop the boot."""
    resource.setrlimit(resource.RLIMIT_NOFILE, _OPEN_FILES)
    for name, value in _SETTINGS.items():
        with contextlib.suppress(OSError), open(f"/proc/sys/{name}", "w") as file:
            file.write(value)
    with socket.socket() as probe:
        fcntl.ioctl(probe, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _UP_AND_RUNNING))
    for folder in ("/etc/profile.d", "/root", "/home/user", "/tmp", "/var/tmp"):
        with contextlib.suppress(OSError):
            os.makedirs(folder)
    for path, target in _LINKS.items():
        with contextlib.suppress(OSError):
            os.symlink(target, path)
    for path, mode in _MODES.items():
        with contextlib.suppress(OSError):
            os.chmod(path, mode)
    with contextlib.suppress(OSError), open("/etc/hosts", "ab+") as hosts:
        hosts.seek(0)
        if _HOSTNAME.encode() not in hosts.read():
            hosts.write(f"127.0.0.1 localhost {_HOSTNAME}\n::1 localhost\n".encode())
    for path, line in _FILES.items():
        with contextlib.suppress(OSError), open(path, "a") as file:
            if not file.tell():
                file.write(f"{line}\n")
