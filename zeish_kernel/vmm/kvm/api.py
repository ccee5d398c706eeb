"""A VMM's HTTP API, on its unix socket.

Requests block in worker threads. That keeps httpx's import off the event loop, and spares it anyio's.
"""

from __future__ import annotations

import asyncio
import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zeish_kernel.base.deadlines import patience
from zeish_kernel.errors import MachineError
from zeish_kernel.vmm.kvm.sockets import address
from zeish_kernel.vmm.launch import Process

SOCKET = "api"


class Unreachable(MachineError):
    """The request never reached the VMM."""


class Refused(MachineError):
    def __init__(self, cause: str, fault: str = "") -> None:
        super().__init__(cause)
        self.fault = fault
        """The VMM's own words."""


def preload() -> None:
    """Import httpx without its command line, whose click and rich take two thirds of the time."""
    if "httpx" not in sys.modules:
        # httpx takes this for a missing optional dependency.
        sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    importlib.import_module("httpx")
    importlib.import_module("httpcore")


class Api:
    def __init__(self, path: Path, title: str) -> None:
        self._path = path
        self._title = title

    async def wait(self, process: Process, route: str) -> dict[str, Any]:
        """Wait for a new process to answer a GET."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + patience(10)
        pause = 0.001
        while True:
            try:
                return await self.request("GET", route)
            except Unreachable:
                if process.exited.done():
                    last = process.output.strip().splitlines()[-3:]
                    raise MachineError(f"{self._title} ended as it started: {' '.join(last)}") from None
                if loop.time() > deadline:
                    raise
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 0.05)

    async def request(
        self, method: str, route: str, body: Mapping[str, object] | None = None, *, seconds: float = 30
    ) -> dict[str, Any]:
        """The reply's JSON object. A cancelled request may still take effect."""
        return await asyncio.to_thread(self._request, method, route, body, patience(seconds))

    def _request(self, method: str, route: str, body: object, seconds: float) -> dict[str, Any]:
        preload()
        import httpx

        what = f"`{method} {route}`"
        try:
            with address(self._path) as name:
                # No TLS is spoken. Left on, `verify` would load the host's certificates for every request.
                transport = httpx.HTTPTransport(uds=name, verify=False)
                with httpx.Client(transport=transport, trust_env=False, timeout=seconds) as client:
                    reply = client.request(method, f"http://vmm{route}", json=body)
        except (OSError, httpx.ConnectError) as error:
            raise Unreachable(
                f"{self._title} can't be reached for {what} ({error})", "restart the kernel"
            ) from error
        except httpx.HTTPError as error:
            raise MachineError(
                f"{self._title} didn't answer {what} ({error})", "restart the kernel"
            ) from error
        try:
            answer = reply.json() if reply.content else {}
        except ValueError:
            answer = None
        if not reply.is_success:
            # Firecracker gives an object with one message, and Cloud Hypervisor a list of them.
            words = (
                answer.values() if isinstance(answer, dict) else answer if isinstance(answer, list) else ()
            )
            fault = " ".join(": ".join(map(str, words)).split())[:500] or str(reply.status_code)
            raise Refused(f"{self._title} refused {what}: {fault}", fault)
        if not isinstance(answer, dict):
            raise MachineError(f"{self._title}'s answer to {what} isn't a JSON object", "reinstall it")
        return answer
