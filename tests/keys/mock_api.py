"""A stand-in for the services that take keys. It notes each request's headers."""

import asyncio
import base64
import gzip
import json
import ssl
import threading

from aiohttp import web

from zeish_kernel.base import own_authority
from zeish_kernel.base.home import Home

KEY = "sk-live/4f9a+7c21d0e8b6a35f14c9"
LARGE = bytes(range(256)) * 8192
COMMIT = "a" * 40


def _events(path):
    if path.endswith("/chat/completions"):
        for word in ("one", "two"):
            yield "", {"choices": [{"index": 0, "delta": {"content": word}}]}
    else:
        for word in ("one", "two"):
            kind = "content_block_delta"
            yield (
                f"event: {kind}\n",
                {"type": kind, "index": 0, "delta": {"type": "text_delta", "text": word}},
            )


class MockApi:
    def __init__(self, folder, name="localhost", *, addresses=("127.0.0.1",), port=0, tls=True):
        self.requests, self.cancelled = [], threading.Event()
        self._next = asyncio.Event()
        authority = own_authority.load(Home(folder / "mock"))
        self.ca = folder / "mock-ca.pem"
        self.ca.write_text(own_authority.certificate(authority))
        (chain := folder / f"{name}.pem").write_text(own_authority.issue(authority, name))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(chain)
        app = web.Application(client_max_size=1 << 26)
        app.router.add_route("*", "/{rest:.*}", self._answer)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._do(self._runner.setup())
        for address in addresses:
            self._do(web.TCPSite(self._runner, address, port, ssl_context=context if tls else None).start())
        self.port = self._runner.addresses[0][1]
        self.host = f"{name}:{self.port}"
        self.url = f"http{'s' * tls}://{self.host}"

    def _do(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._do(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)

    @property
    def last(self):
        return self.requests[-1]

    async def _answer(self, request):
        self.requests.append({"path": request.raw_path, **{k.lower(): v for k, v in request.headers.items()}})
        given = request.headers.get("Authorization", "")
        if given.startswith("Basic "):
            given += " " + base64.b64decode(given[6:]).decode()
        is_known, path = KEY in given or request.headers.get("X-Api-Key") == KEY, request.path
        if path == "/echo":
            body = json.dumps({"given": given, "body": (await request.read()).decode()})
            return web.Response(text=body, headers={"X-Given": given})
        if path == "/length":
            return web.Response(text=str(len(await request.read())))
        if path == "/gzip":
            return web.Response(body=gzip.compress(given.encode()), headers={"Content-Encoding": "gzip"})
        if path == "/other-coding":
            return web.Response(body=given.encode(), headers={"Content-Encoding": "compress"})
        if path == "/large":
            return web.Response(body=LARGE + given.encode())
        if path == "/redirect":
            raise web.HTTPFound(request.query["to"])
        if path == "/next":
            self._next.set()
            return web.Response(status=204)
        if path == "/never":
            try:
                await asyncio.Event().wait()
            finally:
                self.cancelled.set()
        if path == "/socket":
            await (socket := web.WebSocketResponse()).prepare(request)
            async for message in socket:
                await socket.send_str(f"{message.data} {given}")
            return socket
        if path == "/stalling-socket":  # one frame with a stall in it, then two with a ping between them
            await (socket := web.WebSocketResponse()).prepare(request)
            size, head, tail = len(given), given[:20].encode(), given[20:].encode()
            request.transport.write(bytes([0x81, size]) + head)
            await asyncio.sleep(0.5)
            request.transport.write(tail + bytes([0x02, 20]) + head + bytes([0x89, size]) + head + tail)
            request.transport.write(bytes([0x80, size - 20]) + tail)
            await socket.send_str(f"é {KEY[:5]}")
            await socket.receive()
            await socket.close(code=4000, message=given.encode())
            return socket
        if path == "/drip":
            await (response := web.StreamResponse()).prepare(request)
            for letter in given:
                await response.write(letter.encode())
                await asyncio.sleep(0.002)
            return response
        if not is_known:
            return web.Response(status=401, headers={"WWW-Authenticate": 'Basic realm="mock"'})
        if path.startswith("/v1/"):  # the second event waits until the client says that it has had the first
            await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(
                request
            )
            self._next.clear()
            for kind, data in _events(path):
                await response.write(f"{kind}data: {json.dumps(data)}\n\n".encode())
                await self._next.wait()
            return response
        if path.endswith("/info/refs"):
            return web.Response(text=f"{COMMIT}\trefs/heads/main\n")
        if "/resolve/" in path:
            return web.Response(body=LARGE, headers={"ETag": '"e1"', "X-Repo-Commit": COMMIT})
        return web.json_response({"name": "known"})
