"""Runs the proxy on a listening socket, for a caller that has no event loop."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future

from zeish_kernel.base.proxy.forwarding import forward
from zeish_kernel.base.proxy.routes import Router
from zeish_kernel.base.proxy.streams import SocketClient
from zeish_kernel.base.tasks import Tasks

MAX_CONNECTIONS = 128
_LAST_LOOKUP_SECONDS = 20


@contextlib.contextmanager
def serving(listener: socket.socket, router: Router) -> Iterator[None]:
    """Answer on `listener`, in a thread. At the end every connection is cut."""
    stop: Future[None] = Future()
    work = _accept(listener.dup(), router, stop)
    thread = threading.Thread(target=asyncio.run, args=[work], name="zeish-proxy", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set_result(None)
        # A name's lookup can't be cancelled, and the thread ends only after it.
        thread.join(_LAST_LOOKUP_SECONDS)
        with contextlib.suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)


async def _accept(listener: socket.socket, router: Router, stop: Future[None]) -> None:
    tasks = Tasks()
    connections: set[asyncio.StreamWriter] = set()

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError):  # either side may hang up at any time
            await forward(SocketClient(reader, writer), router)
            writer.close()
            await writer.wait_closed()

    def cut(writer: asyncio.StreamWriter) -> None:
        connections.discard(writer)
        if not writer.is_closing() or writer.transport.get_write_buffer_size():
            writer.transport.abort()

    def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(connections) >= MAX_CONNECTIONS or stop.done():
            return cut(writer)
        connections.add(writer)
        tasks.spawn(answer(reader, writer)).add_done_callback(lambda _: cut(writer))

    server = await asyncio.start_server(connected, sock=listener, backlog=MAX_CONNECTIONS)
    try:
        await asyncio.wrap_future(stop)
    finally:
        server.close()
        await tasks.cancel()
