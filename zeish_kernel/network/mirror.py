"""Serves a guest from a package index that needs a login. The host adds it, and only to downloads."""

from __future__ import annotations

import contextlib
import re
import ssl
from functools import lru_cache
from urllib.parse import unquote, urlsplit

import httpx

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.proxy.messages import explain, explaining, head, read_request
from zeish_kernel.base.proxy.streams import PIECE
from zeish_kernel.network import proxy
from zeish_kernel.network.indexes import HostIndexes, Index
from zeish_kernel.network.judge import Judge
from zeish_kernel.network.streams import GuestStream

_MAX_PAGE = 64 << 20
_ASKED = ("accept", "range", "if-range", "if-modified-since", "if-none-match", "cache-control", "user-agent")
_ANSWERED = ("content-type", "content-range", "accept-ranges", "etag", "last-modified", "cache-control")
_PACKAGE = re.compile(r"\.(whl|tar\.gz|tar\.bz2|zip|deb)(\.metadata)?$")


def may_fetch(index: Index, target: str) -> bool:
    """The login is good for the index's folder, and for package files elsewhere on its server."""
    path = unquote(target.partition("?")[0])
    if not path.startswith("/") or ".." in path.split("/") or re.search(r"[\\;%\0]", path) or "#" in target:
        return False
    folder = unquote(urlsplit(index.url).path).rstrip("/")
    return f"{path}/".startswith(f"{folder}/") or bool(_PACKAGE.search(path))


@lru_cache(2)
def _trust(authorities: str) -> ssl.SSLContext:
    context = ssl.create_default_context()
    with contextlib.suppress(ssl.SSLError, ValueError):  # there are none, or one is damaged
        context.load_verify_locations(cadata=authorities)
    return context


async def serve(guest: GuestStream, judge: Judge, host: HostIndexes, index: Index, local: str) -> None:
    """Answer one request. `local` is the origin that the guest knows this index by."""
    async with contextlib.AsyncExitStack() as stack:
        response = None
        async with explaining(guest):
            request = await read_request(guest)
            if request.method not in ("GET", "HEAD") or not may_fetch(index, request.target):
                return await explain(guest, 403, "The host's login is only for downloading packages")
            _, upstream = await proxy.route(judge, host, urlsplit(index.url).scheme, *index.endpoint)
            unchecked = {index.endpoint[0], urlsplit(index.url).netloc} & set(host.trusted_hosts)
            verify = False if unchecked else _trust(host.authorities())
            client = httpx.AsyncClient(
                auth=index.login, verify=verify, proxy=upstream, trust_env=False, timeout=patience(60)
            )
            await stack.enter_async_context(client)
            headers = [item for item in request.headers if item[0].lower() in _ASKED]
            headers.append(("Accept-Encoding", "identity"))
            try:
                response = await stack.enter_async_context(
                    client.stream(request.method, index.origin + request.target, headers=headers)
                )
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                await explain(guest, 502, f"The host can't reach {index.origin}: {error!s:.120}")
        if response:
            with contextlib.suppress(httpx.HTTPError):  # the guest finds the body cut short
                await _relay(guest, response, index.origin, local)


async def _relay(guest: GuestStream, response: httpx.Response, origin: str, local: str) -> None:
    """Links to the index's server are bent back here, or they would be followed with no login."""
    first = f"HTTP/1.1 {response.status_code} {httpx.codes.get_reason_phrase(response.status_code)}"
    theirs = {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in response.headers.raw}
    headers = [("connection", "close"), *((name, theirs[name]) for name in _ANSWERED if name in theirs)]
    if "location" in theirs:
        headers.append(("location", re.sub(f"^{re.escape(origin)}/", f"{local}/", theirs["location"])))
    if not response.is_success:  # an error's page can quote the request, and its login
        await guest.write(head(first, [*headers, ("content-length", "0")]))
    elif re.search("html|json", theirs.get("content-type", "")):
        page = bytearray()
        async for piece in response.aiter_bytes():
            page += piece
            if len(page) > _MAX_PAGE:
                return await explain(guest, 502, "The index's page is too large")
        page = page.replace(f"{origin}/".encode(), f"{local}/".encode())
        await guest.write(head(first, [*headers, ("content-length", str(len(page)))]))
        for start in range(0, len(page), PIECE):
            await guest.write(bytes(page[start : start + PIECE]))
    else:
        headers += [(name, theirs[name]) for name in ("content-length", "content-encoding") if name in theirs]
        await guest.write(head(first, headers))
        async for piece in response.aiter_raw(PIECE):
            await guest.write(piece)
