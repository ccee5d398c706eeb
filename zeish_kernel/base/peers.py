"""Who is at the other end of a connection on this host's loopback."""

import contextlib
import os
import socket
import struct
import sys

from zeish_kernel.base.addresses import Endpoint

_NETLINK_SOCK_DIAG, _BY_FAMILY, _REQUEST, _ANY = 4, 20, 1, 0xFFFFFFFF
_OWNER_AND_INODE = 80


def is_this_user(theirs: Endpoint, ours: Endpoint) -> bool:
    """Over IPv4. Root counts too. A socket that has been closed already is nobody's."""
    if sys.platform != "linux":
        return _is_listed(theirs, ours)
    ports = struct.pack(">HH", theirs[1], ours[1])
    addresses = b"".join(socket.inet_aton(address).ljust(16, b"\0") for address, _ in (theirs, ours))
    body = struct.pack("BBxxI", socket.AF_INET, socket.IPPROTO_TCP, _ANY) + ports + addresses
    body += struct.pack("III", 0, _ANY, _ANY)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as linux:
        linux.send(struct.pack("IHHII", 16 + len(body), _BY_FAMILY, _REQUEST, 0, 0) + body)
        answer = linux.recv(4096)
    # With no such connection, Linux answers with an error, or with whoever listens on that port.
    if struct.unpack_from("H", answer, 4)[0] != _BY_FAMILY or answer[20:24] != ports:
        return False
    owner, inode = struct.unpack_from("II", answer, _OWNER_AND_INODE)
    return inode != 0 and owner in (os.geteuid(), 0)


def _is_listed(theirs: Endpoint, ours: Endpoint) -> bool:
    """Other systems tell a user only of that user's own processes."""
    import psutil

    user = psutil.Process().username()
    for process in psutil.process_iter(["username"]):
        with contextlib.suppress(psutil.Error):
            if process.info["username"] == user and any(
                (each.laddr, each.raddr) == (theirs, ours) for each in process.net_connections("tcp4")
            ):
                return True
    return False
