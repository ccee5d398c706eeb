"""What a sandbox that goes up to each of a server's bounds costs another.

Its client is this file as a program. It reads as fast as it can, and keeps nothing. It would run on another host, so
here it has the lowest priority.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any

import httpx

if TYPE_CHECKING:
    from steps import Bench

SECONDS = 15
COMPUTING = "computing"
FLOODS = {
    "text": ["text"],
    "small displays": ["displays"],
    "the largest JSON": ["json"],
    "files": ["download", "upload"],
    "connections": ["connections", "requests"],
    "all at once": ["text", "json", "download", "upload", "connections", "requests"],
}
SET_UP = """
import os, socket, sys
def show(values):  # as `display` would, but without the emulated guest's own minutes of encoding
    kernel = get_ipython().kernel
    content = b'{"metadata": {}, "data": {"application/json": [%b0]}}' % (b"[]," * values)
    message = kernel.session.msg("display_data", {}, parent=kernel.get_parent())
    kernel.session.send(kernel.iopub_socket, {**message, "content": content})
"""
CELLS = {
    COMPUTING: "while True: pass",
    "text": "for _ in range(9): sys.stdout.write('x' * (8 << 20)); sys.stdout.flush()",
    "displays": "for n in range(10_000): display(n, display_id='one' if n % 2 else None)",
    "json": "show(250_000); show(15_000_000); show(250_000); show(250_000)",
    "connections": "held = [socket.create_connection(('127.0.0.1', PORT)) for _ in range(128)]\n"
    "while True:\n    for one in held: one.recv(1 << 16)",
}


def measure(bench: Bench) -> None:
    import serving

    from zeish_kernel import Sandbox

    port = _free_port()
    flags = "--vmm", bench.vmm.name, "--network", f"localhost:{port}", "--token-seconds", "86400"
    with (
        warnings.catch_warnings(action="ignore"),
        serving.server(*flags, "--spares", "0") as (server, access),
        Sandbox.create(timeout=0, **access) as quiet,
        httpx.Client(base_url=access["api_url"], trust_env=False, timeout=None) as http,
    ):
        probes: dict[str, Callable[[], object]] = {
            "a trivial cell": lambda: quiet.run_code("1"),
            "/health": lambda: http.get("/api/v1/health").raise_for_status(),
        }
        for _ in range(bench.repeats):
            for name, kinds in {COMPUTING: [COMPUTING], **FLOODS}.items():
                with (
                    Sandbox.create(timeout=0, **access) as loud,
                    _flooding(access, loud.sandbox_id, port, kinds),
                ):
                    for probe, times in _times(probes).items():
                        bench.report.add(f"{probe} beside {name}", statistics.median(times))
                        bench.report.add(f"the mean of {probe} beside {name}", statistics.mean(times))
                        bench.report.add(f"the longest {probe} beside {name}", max(times))
                bench.report.add(
                    f"the server's peak memory so far, after {name}", serving.peak_mib(server), "MiB"
                )
        bench.report.add("the server's peak memory beside floods", serving.peak_mib(server), "MiB")


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _times(probes: dict[str, Callable[[], object]]) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in probes}
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        for name, probe in probes.items():
            time.sleep(0.02)
            began = time.perf_counter()
            probe()
            times[name].append(time.perf_counter() - began)
    return times


@contextlib.contextmanager
def _flooding(access: dict[str, Any], sandbox_id: str, port: int, kinds: list[str]) -> Iterator[None]:
    argv = [sys.executable, __file__, f"{access['api_url']}/api/v1/sandboxes/{sandbox_id}", str(port), *kinds]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client:
        assert client.stdin and client.stdout
        try:
            print(access["api_key"], file=client.stdin, flush=True)
            client.stdout.readline()
            time.sleep(2)
            yield
            assert client.poll() is None, "the flood has ended"
        finally:
            client.kill()


async def _flood(url: str, key: str, port: int, kinds: list[str]) -> None:
    async def pour(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError):
            while True:
                writer.write(bytes(1 << 16))
                await writer.drain()

    async def zeros() -> AsyncIterator[bytes]:
        for _ in range(256):
            yield bytes(1 << 20)

    async def ask(method: str, path: str, **parts: Any) -> None:
        async with http.stream(method, url + path, **parts) as response:
            response.raise_for_status()
            async for _ in response.aiter_raw():
                pass

    async def work_of(kind: str) -> Callable[[], Awaitable[object]]:
        if kind in CELLS:
            context = (await http.post(f"{url}/contexts", json={})).json()["id"]
            cell = {"context_id": context, "timeout": 0, "stream": True}
            await ask("POST", "/code", json={**cell, "code": f"{SET_UP}\nPORT = {port}"})
            return lambda: ask("POST", "/code", json={**cell, "code": CELLS[kind]})
        if kind == "requests":
            job = await http.post(
                f"{url}/commands", json={"cmd": "sleep 1d", "background": True, "timeout": 0}
            )
            return lambda: asyncio.gather(*(ask("GET", f"/commands/{job.json()['pid']}") for _ in range(245)))
        if kind == "upload":
            return lambda: ask("PUT", "/files/content?path=/tmp/up", content=zeros())
        await ask("POST", "/commands", json={"cmd": "truncate -s 1G /tmp/down"})
        return lambda: ask("GET", "/files/content?path=/tmp/down")

    async def repeat(work: Callable[[], Awaitable[object]]) -> None:
        while True:
            await work()

    limits = httpx.Limits(max_connections=None)
    async with (
        httpx.AsyncClient(trust_env=False, timeout=None, limits=limits) as http,
        await asyncio.start_server(pour, "127.0.0.1", port, backlog=256),
    ):
        token = (await http.post(f"{url}/token", headers={"Authorization": f"Bearer {key}"})).json()["token"]
        http.headers["Authorization"] = f"Bearer {token}"
        works = [await work_of(kind) for kind in kinds]
        print(flush=True)
        await asyncio.gather(*map(repeat, works))


if __name__ == "__main__":
    os.nice(19)
    asyncio.run(_flood(sys.argv[1], input(), int(sys.argv[2]), sys.argv[3:]))
