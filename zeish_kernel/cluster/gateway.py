"""Ray's driver. Its standard input is a socket that brings a new pipe for each request.

It exits when that socket closes, and Ray then ends all that it started on the nodes.
"""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import sys
from typing import TYPE_CHECKING

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.home import Home
from zeish_kernel.base.race import first
from zeish_kernel.base.tasks import Tasks, log
from zeish_kernel.cluster.pipe import Pipe
from zeish_kernel.cluster.records import Fetch, Job, Ready, Refused
from zeish_kernel.errors import HostError, ZeishError
from zeish_kernel.store.store import Store

if TYPE_CHECKING:
    from zeish_kernel.cluster.fleet import Fleet

_JOINING_SECONDS = 30


def _join(address: str) -> None:
    import ray

    ray.init(address, log_to_driver=False, logging_level=logging.ERROR)


class Gateway:
    def __init__(self, store: Store, address: str) -> None:
        self._store = store
        self._address = address
        self._control = socket.socket(fileno=os.dup(0))
        self._requests = Tasks()
        self._fleet = asyncio.create_task(self._connect())
        self._over = asyncio.Event()

    async def run(self) -> None:
        asyncio.get_running_loop().add_reader(self._control, self._accept)
        await self._over.wait()

    def _accept(self) -> None:
        _, fds, _, _ = socket.recv_fds(self._control, 1, 1)
        if fds:
            self._requests.spawn(self._serve(socket.socket(fileno=fds[0])))
        else:
            asyncio.get_running_loop().remove_reader(self._control)
            self._over.set()

    async def _connect(self) -> Fleet:
        try:
            async with asyncio.timeout(patience(_JOINING_SECONDS)):
                await asyncio.to_thread(_join, self._address)
        except Exception as error:
            # The next request gets a new gateway: Ray may still be trying in this one.
            self._control.shutdown(socket.SHUT_RD)
            cause = str(error).strip().partition("\n")[0].rstrip(".")[:300] or "it didn't answer"
            raise HostError(
                f"Can't join the Ray cluster at {self._address} ({cause})",
                "check `ray_address`, and that `ray start` has made this host one of its nodes",
            ) from error
        from zeish_kernel.cluster.fleet import Fleet

        return Fleet(self._store)

    async def _serve(self, end: socket.socket) -> None:
        pipe = await Pipe.on(end)
        try:
            request = await pipe.receive()
            fleet = await asyncio.shield(self._fleet)
            if isinstance(request, Job):
                from zeish_kernel.cluster.dispatch import Dispatch

                await Dispatch(fleet, request, pipe).serve()
            elif isinstance(request, Fetch):
                await first(fleet.fetch(request), pipe.receive())
                await pipe.send(Ready())
        except ZeishError as error:
            await pipe.send(Refused(error))
        except Exception as error:
            log.error("A request to the cluster failed", exc_info=error)
            await pipe.send(Refused(HostError(f"Ray failed ({error!r:.300})", "check it with `ray status`")))
        finally:
            pipe.close()

    async def finish(self) -> None:
        """If the cluster couldn't be joined, let those who asked hear why."""
        if self._fleet.done() and self._fleet.exception():
            await first(self._requests.wait(), asyncio.sleep(1))


async def _main(home: str, address: str) -> None:
    with Store(Home(home), lazy=True) as store:
        gateway = Gateway(store, address)
        await gateway.run()
        await gateway.finish()
    # An ordinary exit would wait for threads that are inside Ray.
    os._exit(0)


if __name__ == "__main__":
    logging.basicConfig(format="zeish: %(message)s")
    asyncio.run(_main(*sys.argv[1:]))
