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


def _inherited(flag: str) -> socket.socket | None:
    """Call before anything is opened, since a wrapper around this command may have closed the descriptor."""
    try:
        end = socket.socket(fileno=int(_option(flag) or ""))
    except (ValueError, OSError):
        return None
    end.set_inheritable(False)
    return end


async def _serve(
    provisioner: socket.socket | None, orders: socket.socket | None, pool: socket.socket | None
) -> int:
    spares = None
    if pool:
        from zeish_provisioner import spare

        if not (spares := await spare.wait(pool, Path(_option("--home") or ""), _option("--template") or "")):
            return 0
        provisioner, orders = _inherited("--provisioner-fd"), _inherited("--orders-fd")
    if not (connection := _option("-f", "--f", "--file", "--IPKernelApp.connection_file")):
        sys.exit("The relay needs Jupyter's connection file: start it with `-f FILE`.")

    from zeish_provisioner.sockets import Sockets

    connection_file = Path(connection.strip("\"'"))
    sockets = Sockets(connection_file)
    if pool:
        with pool:
            pool.send(b"t")

    from zeish_provisioner import choice
    from zeish_provisioner.relay import Relay
    from zeish_provisioner.restart import RestartChannel

    spec = Path(spec_file) if (spec_file := _option("--spec")) else None
    kernel = choice.create(connection_file, sockets.key, _option("--config"), spec, spares, orders)
    try:
        return await Relay(sockets, kernel, RestartChannel(provisioner) if provisioner else None).run()
    finally:
        sockets.close()


def main() -> None:
    signal.signal(signal.SIGINT, lambda *caught: None)
    inherited = [_inherited(flag) for flag in ("--provisioner-fd", "--orders-fd", "--spare")]

    import asyncio
    import logging

    from zeish_kernel.base import heap

    heap.use_one_arena()
    logging.basicConfig(format="zeish: %(message)s")
    # Windows' default loop can't watch ZMQ's sockets.
    status = asyncio.SelectorEventLoop().run_until_complete(_serve(*inherited))
    # An image build in a thread would hold up an ordinary exit. What it leaves is swept by the next.
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    main()
