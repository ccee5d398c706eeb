"""What runs between the two bubblewraps: in the step's network namespace, but beyond the reach of its processes."""

import marshal
import os
import socket
import sys

from zeish_kernel.images.owners import tracer
from zeish_kernel.images.owners.identity import Identity, Ids

PORT = 3128


def main() -> None:
    """The arguments are a socket to the host, a file with the user and the owners, and the command."""
    # With this socket the host serves the proxy in the namespace, and needs no tap device.
    with socket.socket(fileno=int(sys.argv[1])) as host, socket.create_server(("127.0.0.1", PORT)) as port:
        socket.send_fds(host, [b"."], [port.fileno()])
    with open(int(sys.argv[2]), "r+b") as state:
        os.set_inheritable(state.fileno(), False)
        uid, gid, groups, owners = marshal.loads(state.read())
        try:
            status = tracer.run(sys.argv[3:], Identity(Ids(*[uid] * 4), Ids(*[gid] * 4), groups), owners)
        except PermissionError:
            sys.exit("this host forbids ptrace")
        state.seek(0)
        state.truncate()
        state.write(marshal.dumps((uid, gid, groups, owners)))
    sys.exit(status)
