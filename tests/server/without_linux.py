"""Runs a module as on another system, as far as Python can tell: `python without_linux.py PLATFORM MODULE ARGS...`.

The libraries are imported first, since they have their own ways on each system.
"""

import importlib
import os
import runpy
import socket
import sys

_LIBRARIES = "asyncio getpass httpx jupyter_client.kernelspec nh3 platformdirs pydantic tornado.websocket zmq"
_ONLY_ON_LINUX = "eventfd pidfd_open memfd_create sched_getaffinity copy_file_range O_TMPFILE O_PATH"
_NOT_ON_WINDOWS = "O_DIRECTORY O_NOFOLLOW O_NONBLOCK fchmod uname getuid statvfs fork"

if __name__ == "__main__":
    for library in (*_LIBRARIES.split(), "ctypes", "shutil", "tempfile", "jupyter_core.utils"):
        importlib.import_module(library)
    _, sys.platform, module, *sys.argv[1:] = sys.argv
    absent = ["pyroute2", "zeish_guest.linux"]
    names = _ONLY_ON_LINUX.split()
    if sys.platform == "win32":
        absent += ["fcntl", "grp", "pwd", "resource", "termios"]
        names += _NOT_ON_WINDOWS.split()
        os.environ.setdefault("USER", "someone")
    sys.modules.update(dict.fromkeys(absent))
    for name in names:
        vars(os).pop(name, None)
    for name in ("AF_VSOCK", "AF_NETLINK", "SO_PEERCRED"):
        vars(socket).pop(name, None)
    runpy.run_module(module, run_name="__main__", alter_sys=True)
