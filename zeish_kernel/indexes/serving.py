"""Serves a guest or a build from a guarded index. The host adds its secrets, and only to downloads."""

from __future__ import annotations

import contextlib
import re
from urllib.parse import urljoin, urlsplit

import httpx

from zeish_kernel.base import authorities
from zeish_kernel.base.addresses import endpoint
from zeish_kernel.base.proxy.messages import Request, basic, explain, explaining, head
from zeish_kernel.base.proxy.onward import Onward
from zeish_kernel.base.proxy.routes import Router
from zeish_kernel.base.proxy.streams import PIECE, Client
from zeish_kernel.indexes.host import HostIndexes
from zeish_kernel.indexes.index import PACKAGE, PIP_OPTIONS, Index

_MAX_PAGE = 64 << 20
_ASKED = ("accept", "range", "if-range", "if-modified-since", "if-none-match", "cache-control", "user-agent")
_ANSWERED = ("content-type", "content-range", "accept-ranges", "etag", "last-modified", "cache-control")


async def serve(host: HostIndexes, index: Index, router: Router, client: Client, request: Request) -> None:
    async with contextlib.AsyncExitStack() as stack:
        response, url = None, ""
        async with explaining(client):
            if request.method not in ("GET", "HEAD") or not (url := index.real_url(request.target) or ""):
                return await explain(client, 403, "The host's login is only for downloading packages")
            place, is_own = endpoint(url), endpoint(url) == index.endpoint
            route = await router(urlsplit(url).scheme, *place)
            unchecked = {place[0], urlsplit(url).netloc} & set(host.trusted_hosts)
            verify = False if unchecked else authorities.context(host.authorities())
            onward = await stack.enter_async_context(contextlib.aclosing(Onward(route, verify, 60)))
            headers = [item for item in request.headers if item[0].lower() in _ASKED]
            headers.append(("Accept-Encoding", "identity"))
            if is_own and index.login:
                headers.append(("Authorization", basic(*index.login)))
            try:
                response = await onward.send(request.method, url, headers)
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                cause = index.disguise(str(error), index.origin)
                await explain(client, 502, f"The host can't reach {index.origin}: {cause:.120}")
        if response:
            with contextlib.suppress(httpx.HTTPError):  # the client finds the body cut short
                path = request.target.partition("?")[0]
                await _relay(client, response, url, index, host.local_origin(index), path)


def _may_have_links(response: httpx.Response, index: Index, path: str) -> bool:
    if path.endswith("repodata.json"):  # conda's list of files, which is huge
        return False
    is_markup = re.search("html|json|xml", response.headers.get("content-type", ""))
    return bool(is_markup) or (index.option in PIP_OPTIONS and not PACKAGE.search(path))


async def _relay(
    client: Client, response: httpx.Response, asked: str, index: Index, local: str, path: str
) -> None:
    """Links to the index's server are bent back here, or they would be followed with no login."""
    first = f"HTTP/1.1 {response.status_code} {httpx.codes.get_reason_phrase(response.status_code)}"
    theirs = {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in response.headers.raw}
    headers = [("connection", "close"), *((name, theirs[name]) for name in _ANSWERED if name in theirs)]
    if response.has_redirect_location:
        shown = index.disguise(url := urljoin(asked, theirs["location"]), local)
        if PACKAGE.search(path) and shown.startswith(local):  # there it may have any name, and any folder
            shown = local + index.stand_in(url, path.rpartition("/")[2])
        headers.append(("location", shown))
    if not response.is_success:  # an error's page can quote the request, and its login
        await client.write(head(first, [*headers, ("content-length", "0")]))
    elif _may_have_links(response, index, path):
        page = bytearray()
        async for piece in response.aiter_bytes():
            page += piece
            # A part of a page could hold a part of a token.
            if len(page) > _MAX_PAGE or response.status_code == httpx.codes.PARTIAL_CONTENT:
                return await explain(client, 502, "The index's page is too large, or isn't whole")
        body = index.disguise(page.decode("latin-1"), local).encode("latin-1", "replace")
        # Its stand-ins last only as long as this process.
        headers = [
            *(pair for pair in headers if pair[0] in ("connection", "content-type")),
            ("cache-control", "no-store"),
        ]
        await client.write(head(first, [*headers, ("content-length", str(len(body)))]))
        for start in range(0, len(body), PIECE):
            await client.write(body[start : start + PIECE])
    else:
        headers += [(name, theirs[name]) for name in ("content-length", "content-encoding") if name in theirs]
        await client.write(head(first, headers))
        async for piece in response.aiter_raw(PIECE):
            await client.write(piece)
