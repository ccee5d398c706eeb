"""Fetches a tenant's image from a registry, into an OCI layout.

skopeo would use the operator's logins, and follow a redirect to any address. Here `network` judges each request.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
import re
import ssl
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from zeish_kernel.api.exceptions import InvalidArgumentException, TemplateException
from zeish_kernel.base import authorities
from zeish_kernel.base.addresses import address, endpoint
from zeish_kernel.base.proxy.messages import Refused, basic
from zeish_kernel.base.proxy.onward import Onward
from zeish_kernel.images.oci.files import blob_name
from zeish_kernel.indexes import host as indexes
from zeish_kernel.network.judge import Judge
from zeish_kernel.network.policy import Policy
from zeish_kernel.network.proxy import route
from zeish_kernel.sandboxes.host import Host
from zeish_kernel.sandboxes.templates import storage
from zeish_kernel.sandboxes.templates.log import Log
from zeish_kernel.sandboxes.templates.plan import Reference

_HUB = "docker.io"
_REFERENCE = re.compile(
    r"(?:(?P<registry>localhost(?::\d{1,5})?|[a-z0-9][a-z0-9-]*(?:(?:\.[a-z0-9-]+)+(?::\d{1,5})?|:\d{1,5}))/)?"
    r"(?P<path>[a-z0-9][a-z0-9._-]*(?:/[a-z0-9][a-z0-9._-]*)*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_ACCEPTED = (
    f"{_MANIFEST}, application/vnd.oci.image.index.v1+json, application/vnd.docker.distribution.manifest.v2+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json"
)
_MAX_JSON = 1 << 20
_MOST_LAYERS = 256
_MOST_HOPS = 8


class Place(NamedTuple):
    registry: str
    path: str
    version: str
    """A tag or a digest."""

    @classmethod
    def of(cls, text: str) -> Place:
        if len(text) > 500 or not (found := _REFERENCE.fullmatch(text.removeprefix("docker://"))):
            raise InvalidArgumentException(
                f"{text[:130]!r} is no image in a registry",
                "give [REGISTRY/]NAME[:TAG][@DIGEST]. A server reads none of its own files",
            )
        registry, path = (found["registry"] or _HUB).replace(f"index.{_HUB}", _HUB), found["path"]
        path = f"library/{path}" if registry == _HUB and "/" not in path else path
        return cls(registry, path, found["digest"] or found["tag"] or "latest")

    @property
    def url(self) -> str:
        """As with Docker, a registry on loopback needs no certificate."""
        if self.registry == _HUB:
            return f"https://registry-1.{_HUB}/v2/{self.path}"
        name = self.registry.partition(":")[0]
        is_local = name == "localhost" or bool((ip := address(name)) and ip.is_loopback)
        return f"{'http' if is_local else 'https'}://{self.registry}/v2/{self.path}"


class Pull:
    def __init__(self, host: Host, network: tuple[str, ...], reference: Reference, log: Log) -> None:
        self._host, self._reference, self._log = host, reference, log
        self._place = Place.of(reference.text)
        self._judge = Judge(Policy.parse(network))
        self._authorization = ""

    async def into(self, layout: Path, most: int) -> None:
        """The blobs are checked by whoever unpacks them."""
        self._indexes = await asyncio.to_thread(indexes.read)
        self._trust = await asyncio.to_thread(
            lambda: ssl.create_default_context(cadata=authorities.with_public(self._indexes.authorities()))
        )
        try:
            await self._fetch(layout, most)
        except Refused as error:
            raise self._failure(str(error), "have the registry added to the server's `network`") from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            raise self._failure(f"{error!s:.200}" or "it didn't answer", "check its name") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise self._failure("the registry's answer makes no sense", "check its name") from None

    def _failure(self, why: str, cure: str) -> TemplateException:
        return TemplateException(f"Can't pull {self._reference.text} ({why})", cure)

    async def _fetch(self, layout: Path, most: int) -> None:
        content = await self._manifest(self._place.version)
        if entries := json.loads(content).get("manifests"):
            ours = [entry for entry in entries if _is_ours(entry.get("platform", {}))]
            if not ours:
                raise self._failure("it isn't built for linux/amd64", "use an image that is")
            content = await self._manifest(
                min(ours, key=lambda e: e["platform"].get("variant", ""))["digest"]
            )
        manifest, own = json.loads(content), f"sha256:{hashlib.sha256(content).hexdigest()}"
        if len(layers := manifest["layers"]) > _MOST_LAYERS:
            raise self._failure(f"it has over {_MOST_LAYERS} layers", "merge them")
        blobs = {blob["digest"]: int(blob["size"]) for blob in (manifest["config"], *layers)}
        if sum(map(abs, blobs.values())) > most:
            raise storage.too_large(self._reference.text, most)
        for number, (digest, size) in enumerate(blobs.items(), 1):
            self._log.say(f"Pulling part {number} of {len(blobs)}, with {size >> 20} MiB")
            (path := layout / blob_name(digest)).parent.mkdir(parents=True, exist_ok=True)
            async with self._of_registry(f"blobs/{digest}") as response:
                await storage.receive(self._host, response.aiter_raw(), path, size, "A layer")
        (path := layout / blob_name(own)).parent.mkdir(exist_ok=True)
        path.write_bytes(content)
        index = {"manifests": [{"mediaType": _MANIFEST, "digest": own, "size": len(content)}]}
        (layout / "index.json").write_text(json.dumps(index))

    async def _manifest(self, version: str) -> bytes:
        if not re.fullmatch(r"\w[\w.:-]*", version):
            raise ValueError
        async with self._of_registry(f"manifests/{version}") as response:
            content = await _whole(response)
        algorithm, _, expected = version.rpartition(":")
        if algorithm and hashlib.new(algorithm, content).hexdigest() != expected:
            raise self._failure("its manifest doesn't match its digest", "push it again")
        return content

    @contextlib.asynccontextmanager
    async def _of_registry(self, path: str) -> AsyncIterator[httpx.Response]:
        url = httpx.URL(f"{self._place.url}/{path}")
        async with self._get(url, self._authorization) as response:
            if response.status_code != 401 or response.url.path != url.path:
                yield self._checked(response)
                return
        await self._log_in(response.headers.get("WWW-Authenticate", ""))
        async with self._get(url, self._authorization) as response:
            yield self._checked(response)

    async def _log_in(self, challenge: str) -> None:
        login = basic(*self._reference.login) if self._reference.login else ""
        if not challenge.lower().startswith("bearer "):
            self._authorization = login
            return
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge[:2000]))
        query = {"service": fields.get("service", ""), "scope": f"repository:{self._place.path}:pull"}
        url = httpx.URL(fields["realm"]).copy_merge_params(query)
        if url.scheme != "https" and self._place.url.startswith("https"):
            raise self._failure("it asks for a login without TLS", "have its operator correct that")
        async with self._get(url, login) as response:
            answer = json.loads(await _whole(self._checked(response)))
        self._authorization = f"Bearer {answer.get('token') or answer['access_token']}"

    def _checked(self, response: httpx.Response) -> httpx.Response:
        if (status := response.status_code) != 200:
            cure = "check its name and tag, and give its login if it is private"
            raise self._failure(
                f"the registry answered {status}", cure if status < 429 else "try again later"
            )
        return response

    @contextlib.asynccontextmanager
    async def _get(self, url: httpx.URL, authorization: str) -> AsyncIterator[httpx.Response]:
        """The login doesn't follow a redirect to another server."""
        for _ in range(_MOST_HOPS):
            if url.scheme not in ("http", "https"):
                raise ValueError
            way = await route(self._judge, self._indexes, url.scheme, *endpoint(str(url)))
            headers = [("Accept", _ACCEPTED), *[("Authorization", authorization)] * bool(authorization)]
            async with (
                contextlib.aclosing(Onward(way, self._trust, 120)) as onward,
                contextlib.aclosing(await onward.send("GET", str(url), headers)) as response,
            ):
                if not response.has_redirect_location:
                    yield response
                    return
            last, url = url, url.join(response.headers["Location"])
            authorization = authorization if (url.scheme, url.netloc) == (last.scheme, last.netloc) else ""
        raise self._failure("it redirects too often", "check its name")


def _is_ours(platform: dict[str, Any]) -> bool:
    return (platform.get("os"), platform.get("architecture")) == ("linux", "amd64")


async def _whole(response: httpx.Response) -> bytes:
    content = b""
    async for chunk in response.aiter_raw():
        if len(content := content + chunk) > _MAX_JSON:
            raise ValueError
    return content
