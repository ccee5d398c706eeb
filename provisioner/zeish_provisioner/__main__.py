"""The kernelspec's command. VS Code runs it with no provisioner, so it must be the whole kernel."""

import os
import signal
import socket
import sys
from pathlib import Path


def _option(*flags: str) -> str | None:
    """The last value of `FLAG X` or `FLAG=X`. Frontends add flags meant for ipykernel, which are ignored."""
    found, words = None, sys.argv[1:]
    for word, following in zip(words, [*words[1:], None], strict=False):
        flag, given, value = word.partition("=")
        if flag in flags:
            found = value if given else following
    return found


def _provisioner_socket() -> socket.socket | None:
    """Call before anything is opened, since a wrapper around this command may have closed the descriptor."""
    try:
        return socket.socket(fileno=int(_option("--provisioner-fd") or ""))
    except (ValueError, OSError):
        return None


def main() -> None:
    connection = _option("-f", "--f", "--file", "--IPKernelApp.connection_file")
    if not connection:
        sys.exit("The relay needs Jupyter's connection file: start it with `-f FILE`.")
    signal.signal(signal.SIGINT, lambda *caught: None)
    provisioner = _provisioner_socket()

    from zeish_provisioner.sockets import Sockets

    connection_file = Path(connection.strip("\"'"))
    sockets = Sockets(connection_file)

    import asyncio
    import logging

    from zeish_provisioner import backend
    from zeish_provisioner.relay import Relay
    from zeish_provisioner.restart import RestartChannel

    async def serve() -> int:
        spec = _option("--spec")
        kernel = backend.create(
            connection_file, sockets.key, _option("--config"), Path(spec) if spec else None
        )
        try:
            return await Relay(sockets, kernel, RestartChannel(provisioner) if provisioner else None).run()
        finally:
            sockets.close()

    logging.basicConfig(format="zeish: %(message)s")
    # Windows' default loop can't watch ZMQ's sockets.
    status = asyncio.SelectorEventLoop().run_until_complete(serve())
    # An image build in a thread would hold up an ordinary exit. What it leaves is swept by the next.
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    main()
