"""The host's end of a guest's TLS connection."""

import asyncio
import contextlib
import os
import ssl
from collections.abc import Callable
from functools import lru_cache

from zeish_kernel.base import own_authority
from zeish_kernel.base.proxy.streams import PIECE, Client


@lru_cache(64)
def _context(authority: str, name: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    context.options |= ssl.OP_NO_RENEGOTIATION
    with open(os.memfd_create("zeish-certificate"), "w") as file:
        file.write(own_authority.issue(authority, name))
        file.flush()
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


class TlsClient(Client):
    """Its errors are OSErrors."""

    def __init__(self, raw: Client, authority: str, name_for: Callable[[str | None], str | None]) -> None:
        """`name_for` gives the certificate's name for the one that the guest asks for, or None to refuse that."""
        super().__init__()
        self.name = ""
        self._raw = raw
        self._flushing = asyncio.Lock()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()

        def choose(tls: ssl.SSLObject | ssl.SSLSocket, asked: str | None, _: object) -> int | None:
            if not (name := name_for(asked)):
                return ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME
            self.name, tls.context = name, _context(authority, name)
            return None

        first = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        first.sni_callback, first.num_tickets = choose, 0
        first.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
        self._tls = first.wrap_bio(self._incoming, self._outgoing, server_side=True)

    async def _flush(self) -> None:
        async with self._flushing:
            while piece := self._outgoing.read(PIECE):
                await self._raw.write(piece)

    async def _receive(self) -> bytes:
        while True:
            try:
                return self._tls.read(PIECE)
            except ssl.SSLWantReadError:
                if not self._flushing.locked():
                    await self._flush()
                if not (piece := await self._raw.read()):
                    return b""
                self._incoming.write(piece)
            except ssl.SSLError:
                await self._flush()  # its alert
                raise

    async def write(self, piece: bytes) -> None:
        if piece:
            self._tls.write(piece)
        else:
            with contextlib.suppress(ssl.SSLError):
                self._tls.unwrap()
        await self._flush()
        if not piece:
            await self._raw.write(b"")
