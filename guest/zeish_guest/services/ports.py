"""A TCP connection to one of the guest's own ports, carried by the link. It needs no network device."""

from __future__ import annotations

import contextlib
import socket
import threading

from zeish_guest.sandboxd.calls import Call, Ended, Refused, service


def _inward(call: Call, connection: socket.socket, done: threading.Event) -> None:
    with contextlib.suppress(OSError):
        try:
            while blobs := call.receive()[1]:
                connection.sendall(blobs[0])
            connection.shutdown(socket.SHUT_WR)
            done.set()
            call.receive()
        except Ended:
            connection.shutdown(socket.SHUT_RDWR)
    done.set()


@service("ports.connect")
def connect(call: Call) -> None:
    """In each direction, a message with no bytes ends the stream."""
    port = call.args["port"]
    for address in ("127.0.0.1", "::1"):
        with contextlib.suppress(OSError):
            connection = socket.create_connection((address, port))
            break
    else:
        raise Refused(f"Nothing listens on port {port} in the sandbox: start the server first.", "NotFound")
    with connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        done = threading.Event()
        threading.Thread(target=_inward, args=(call, connection, done), daemon=True).start()
        while data := connection.recv(1 << 16):
            call.send({}, data)
        call.send({})
        done.wait()
