"""`%forward`: a session's links to ports of whichever machine the kernel has."""

from __future__ import annotations

import asyncio
import getpass
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from zeish_kernel.errors import RequestRefused
from zeish_kernel.workspace.parties import Guest

if TYPE_CHECKING:
    from zeish_provisioner.forwarded_port import ForwardedPort

MOST_FORWARDS = 8


class Forwards:
    """A session's `Ports`."""

    def __init__(self, machine: Callable[[], Guest]) -> None:
        self._machine = machine
        self._by_port: dict[int, ForwardedPort] = {}
        self._changing = asyncio.Lock()

    async def forward(self, port: int) -> tuple[str, str]:
        from zeish_provisioner.forwarded_port import ForwardedPort

        if not 0 < port < 1 << 16:
            raise RequestRefused(f"{port} is no port", "give a number from 1 to 65535")
        async with self._changing:
            if not (forward := self._by_port.get(port)):
                if len(self._by_port) >= MOST_FORWARDS:
                    raise RequestRefused(
                        f"A kernel forwards at most {MOST_FORWARDS} ports",
                        f"end one of {', '.join(map(str, self._by_port))} with `%forward rm PORT`",
                    )
                forward = ForwardedPort(self._machine, port)
                await forward.listen()
                self._by_port[port] = forward
        ours = forward.host_port
        return f"http://{forward.host}/", f"ssh -L {ours}:127.0.0.1:{ours} {_login()}{socket.gethostname()}"

    async def stop_forwarding(self, port: int) -> None:
        if not (forward := self._by_port.pop(port, None)):
            raise RequestRefused(f"Port {port} isn't forwarded", "`%forward PORT` starts that")
        await forward.close()

    async def close(self) -> None:
        for port in list(self._by_port):
            await self.stop_forwarding(port)


def _login() -> str:
    try:
        return f"{getpass.getuser()}@"
    except (KeyError, OSError):  # a container's user may have no name
        return ""
