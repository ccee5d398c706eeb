"""The unix sockets that a VMM listens on in its folder."""

import asyncio
import errno
import os
import re
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

VSOCK = "vsock"
_MAX_ANSWER = len(b"OK 4294967295\n")


@contextmanager
def address(path: Path) -> Iterator[str]:
    """A name to connect to the socket at `path` by. It is short, as an address holds only 107 bytes.

    The VMM can write to its folder, so a link there could lead to any of this user's sockets.
    """
    fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        if not stat.S_ISSOCK(os.fstat(fd).st_mode):
            raise OSError(errno.ENOTSOCK, os.strerror(errno.ENOTSOCK), str(path))
        yield f"/proc/self/fd/{fd}"
    finally:
        os.close(fd)


async def connect_vsock(path: Path, port: int) -> socket.socket:
    """A non-blocking stream to a port of the guest. It may be dead even so, just after a load or a resume."""
    loop = asyncio.get_running_loop()
    stream = socket.socket(socket.AF_UNIX)
    try:
        stream.setblocking(False)
        with address(path) as name:
            stream.connect(name)
        await loop.sock_sendall(stream, b"CONNECT %d\n" % port)
        answer = b""
        # One byte at a time, because what follows the line is the guest's, and belongs to the caller.
        while not answer.endswith(b"\n") and len(answer) < _MAX_ANSWER:
            if not (byte := await loop.sock_recv(stream, 1)):
                break
            answer += byte
        if not re.fullmatch(rb"OK \d+\n", answer):
            raise ConnectionRefusedError(
                errno.ECONNREFUSED, f"Nothing listens on the guest's vsock port {port}"
            )
    except BaseException:
        stream.close()
        raise
    return stream
