"""E2B's control API: making, listing, saving and ending sandboxes. It takes the server's key."""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any, TypeVar
from urllib.parse import parse_qsl, unquote

from zeish_kernel.api import operations as ops
from zeish_kernel.api import records as r
from zeish_kernel.api.exceptions import (
    InvalidArgumentException,
    NotFoundException,
    SandboxException,
    SandboxNotFoundException,
)
from zeish_kernel.api.local import WakeSandbox
from zeish_kernel.images import catalog
from zeish_kernel.kernel.message import Json
from zeish_kernel.sandboxes.host import Host
from zeish_kernel.sdk import network as sdk_network
from zeish_kernel.server.bodies import as_object
from zeish_kernel.server.e2b import options
from zeish_kernel.server.e2b.base import ACCESS, TRAFFIC, Route, unsupported

T = TypeVar("T")
Action = Callable[["Control"], Awaitable[None]]
ROUTES: dict[str, dict[str, Action]] = {}
DAEMON_VERSION = "0.6.4"
"""The version of E2B's guest daemon whose features are served. Clients choose their requests by it."""
_NEVER = datetime(9999, 1, 1, tzinfo=UTC)
_BUILD_SECONDS = 45


class StillBuilding(SandboxException):
    status_code = 503


def _at(*routes: str) -> Callable[[Action], None]:
    def register(action: Action) -> None:
        for method, path in map(str.split, routes):
            ROUTES.setdefault(path.replace("~", "/sandboxes/(?P<id>[^/]+)"), {})[method] = action

    return register


class Control(Route):
    def initialize(self, actions: dict[str, Action]) -> None:
        self._actions, self.methods = actions, tuple(actions)

    def authenticate(self) -> object:
        self.client = self.service.credentials.check_key(
            self.request.headers.get("X-API-Key", ""), "E2B_API_KEY"
        )
        return None

    async def answer(self) -> None:
        action = self._actions[self.request.method or ""]
        self.label, self.given = f"E2B{action.__name__}", as_object(await self.whole_body())
        await action(self)

    @property
    def is_audited(self) -> bool:
        """As in our own API, but describing one sandbox gives its tokens out."""
        return super().is_audited and (
            bool(self.ids) or (self.request.method, self.get_status()) != ("GET", 200)
        )

    async def call(self, kind: type[ops.OnSandbox[T]], **arguments: Any) -> T:
        return await self.host.call(kind(sandbox_id=self.path_kwargs["id"], **arguments))

    def query(self, name: str, read: Callable[[str], Any] = str) -> Any:
        try:
            return read(text) if (text := self.get_query_argument(name, "")) else None
        except ValueError:
            raise InvalidArgumentException(f"`{name}` can't be read", "see E2B's description of it") from None

    def reply_page(
        self, items: dict[str, T], shown: Callable[[T], Json], *, newest_first: bool = True
    ) -> None:
        """A page's token is the key of its last item."""
        after, limit = self.query("nextToken"), max(1, self.query("limit", int) or 100)
        keys = sorted(items, reverse=newest_first)
        keys = [key for key in keys if not after or (key < after if newest_first else key > after)]
        if len(keys) > limit:
            self.set_header("X-Next-Token", keys[limit - 1])
        self.reply([shown(items[key]) for key in keys[:limit]])

    @property
    def domain(self) -> str:
        """What follows `PORT-ID.` in a sandbox's host name. With none, a client would send its tokens to E2B."""
        return re.sub(r"^(127\.[0-9.]+|\[::1\])(?=:|$)", "localhost", self.request.host.removeprefix("api."))

    def access(self, info: r.SandboxInfo) -> Json:
        """What a client needs to use a sandbox."""
        self.ids += (info.sandbox_id,)
        return {
            **_summary(info),
            "domain": self.domain,
            "envdAccessToken": self.lasting(ACCESS, info.sandbox_id),
            "trafficAccessToken": self.lasting(TRAFFIC, info.sandbox_id),
        }


def _summary(info: r.SandboxInfo) -> Json:
    return {
        "sandboxID": info.sandbox_id,
        "templateID": info.template_id,
        "clientID": "zeish",
        "envdVersion": DAEMON_VERSION,
        "startedAt": info.started_at.isoformat(),
        "endAt": (info.end_at or _NEVER).isoformat(),
        "state": _state(info),
        "cpuCount": info.cpu_count,
        "memoryMB": info.memory_mb,
        "diskSizeMB": info.disk_mb,
        "metadata": info.metadata,
        "volumeMounts": [{"name": one.name, "path": one.path} for one in info.volume_mounts],
        "lifecycle": {"onTimeout": info.lifecycle.on_timeout, "autoResume": info.lifecycle.auto_resume},
        "pausedRetentionSeconds": None,
        "expiresAt": None,
    }


def _state(info: r.SandboxInfo) -> str:
    """E2B has no word for a sandbox whose machine has died. Connecting to one says what became of it."""
    return "running" if info.state == r.SandboxState.RUNNING else "paused"


async def _all(host: Host, listing: ops.Listing[T]) -> list[T]:
    items: list[T] = []
    while True:
        page = await host.call(listing)
        items += page.items
        if not page.next_token:
            return items
        listing.next_token = page.next_token


async def _snapshot_id(host: Host, name: str) -> str | None:
    """E2B uses a snapshot's name where it does a template's. The newest of that name counts."""
    found = await _all(host, ops.ListSnapshots(limit=1000))
    return next((one.snapshot_id for one in reversed(found) if name in (one.snapshot_id, *one.names)), None)


async def template_named(host: Host, name: object) -> object:
    if isinstance(name, str) and await host.templates.has(name):
        return name
    if not isinstance(name, str) or name in catalog.BUILT_IN or catalog.exists(host.store.home, name):
        return name
    return options.TEMPLATES.get(name) or await _snapshot_id(host, name) or name


async def _outlasting(host: Host, operation: ops.CreateSandbox) -> r.SandboxInfo:
    """An image's build takes longer than a client waits, so it goes on, and the sandbox is then thrown away."""
    template = operation.template or ""
    if template not in catalog.BUILT_IN or catalog.exists(host.store.home, template):
        return await host.call(operation)

    async def prepare() -> None:
        info = await host.call(ops.CreateSandbox(template=template))
        await host.call(ops.KillSandbox(sandbox_id=info.sandbox_id))

    if not (building := host.building.get(template)):
        building = host.building[template] = asyncio.create_task(prepare())
        building.add_done_callback(lambda _: host.building.pop(template))
    if not (await asyncio.wait([building], timeout=_BUILD_SECONDS))[0]:
        raise StillBuilding(
            f"The server is building the image {template}, once",
            "try again in a few minutes: its log shows how far it is",
        )
    building.result()
    return await host.call(operation)


@_at("POST /sandboxes", "POST /v2/sandboxes")
async def create(request: Control) -> None:
    given, host = request.given, request.host
    if request.request.path == "/sandboxes" and given.get("allow_internet_access") is True:
        del given["allow_internet_access"]  # the clients of that route send it unasked
    operation = options.creation(given, await template_named(host, given.get("templateID")))
    if operation.public_ports is None:
        operation.public_ports = request.service.limits.public_traffic == "default"
    if key := request.request.headers.get("Idempotency-Key"):
        info = await request.replays.once(key, repr(operation), lambda: _outlasting(host, operation))
    else:
        info = await _outlasting(host, operation)
    request.reply(request.access(info), 201)


def _pairs(text: str) -> list[str]:
    return [f"{unquote(name)}={unquote(value)}" for name, value in parse_qsl(text, keep_blank_values=True)]


@_at("GET /sandboxes", "GET /v2/sandboxes")
async def list_sandboxes(request: Control) -> None:
    states = "running" if request.request.path == "/sandboxes" else "running,paused"
    states = ",".join(request.get_query_arguments("state")) or states
    since = request.query("startedAfter", lambda text: datetime.fromisoformat(text).timestamp()) or 0
    template = await template_named(request.host, request.query("template"))
    listing = ops.ListSandboxes(limit=1000, metadata=request.query("metadata", _pairs) or [])
    wanted = {
        f"{info.started_at.timestamp():.6f}-{info.sandbox_id}": info
        for info in await _all(request.host, listing)
        if _state(info) in states.split(",")
        and info.started_at.timestamp() >= since
        and template in (None, info.template_id)
    }
    request.reply_page(wanted, _summary, newest_first=request.query("order") != "asc")


@_at("GET ~")
async def get(request: Control) -> None:
    request.reply(request.access(await request.call(ops.GetSandbox)))


@_at("DELETE ~")
async def kill(request: Control) -> None:
    await request.call(ops.KillSandbox)
    request.reply(None, 204)


@_at("POST ~/connect", "POST /v2~/connect", "POST ~/resume")
async def connect(request: Control) -> None:
    options.refuse_others(request.given, "timeout", "memory")
    if request.given.get("memory") is False:
        raise unsupported("on_resume='reboot'", "pause it with `keep_memory=False`")
    info = await request.call(WakeSandbox, timeout=options.seconds(request.given))
    request.reply(request.access(info), 201 if request.request.path.endswith("/resume") else 200)


@_at("POST ~/pause")
async def pause(request: Control) -> None:
    options.refuse_others(request.given, "memory", "requireHealthyGuest")  # a pause always needs that
    try:
        done = (await request.call(ops.PauseSandbox, keep_memory=request.given.get("memory"))).done
    except SandboxException as error:
        if error.status_code == 409:  # which clients take for "it was paused already"
            error.status_code = 500
        raise
    if not done:
        raise SandboxException("The sandbox is paused already.")
    request.reply(None, 204)


@_at("POST ~/timeout")
async def set_timeout(request: Control) -> None:
    await request.call(ops.SetTimeout, timeout=options.seconds(request.given))
    request.reply(None, 204)


@_at("POST ~/fork")
async def fork(request: Control) -> None:
    options.refuse_others(request.given, "timeout", "count")
    count, timeout = request.given.get("count", 1), options.seconds(request.given)
    clones = await request.call(ops.CloneSandbox, count=count, timeout=timeout)
    request.reply([{"sandbox": request.access(info)} for info in clones], 201)


@_at("PUT ~/network")
async def update_network(request: Control) -> None:
    internet = request.given.pop("allow_internet_access", None)
    if "allowPublicTraffic" in request.given:
        raise unsupported("allowPublicTraffic", "choose that when you create the sandbox")
    network, rules = options.network(request.given, internet), sdk_network.rules(request.given)
    if rules and request.host.paused.get(request.path_kwargs["id"]):  # its only way to get their values again
        await request.call(WakeSandbox, secrets=rules)
    await request.call(ops.UpdateNetwork, network=network)
    await request.call(ops.UpdateSecrets, secrets=rules, replace_rules=True)
    request.reply(None, 204)


@_at("GET ~/metrics")
async def metrics(request: Control) -> None:
    start, end = request.query("start", float), request.query("end", float)
    readings = await request.call(ops.ListMetrics, start=start, end=end and end + 1)  # it is in whole seconds
    request.reply([*map(_reading, readings)])


def _reading(one: r.SandboxMetrics) -> Json:
    return {
        "timestamp": one.timestamp.isoformat(),
        "timestampUnix": int(one.timestamp.timestamp()),
        "cpuCount": one.cpu_count,
        "cpuUsedPct": one.cpu_used_pct,
        "memUsed": one.mem_used,
        "memTotal": one.mem_total,
        "memCache": one.mem_cache,
        "diskUsed": one.disk_used,
        "diskTotal": one.disk_total,
    }


@_at("GET ~/logs", "GET /v2~/logs")
async def logs(request: Control) -> None:
    """The first route has `start` for the second's `cursor`, and gives each entry twice."""
    since = request.query("cursor", int) or request.query("start", int) or 0
    entries = [
        {
            "timestamp": entry.timestamp.isoformat(),
            "message": entry.text,
            "level": "warn" if entry.kind == "refused" else "info",
            "fields": {"kind": entry.kind},
        }
        for entry in await request.call(ops.GetLogs)
        if entry.timestamp.timestamp() * 1000 >= since
    ][: request.query("limit", int) or 1000]
    if request.request.path.startswith("/v2/"):
        return request.reply({"logs": entries})
    lines = [
        {"timestamp": one["timestamp"], "line": json.dumps({**one, "logger": "zeish"})} for one in entries
    ]
    request.reply({"logs": lines, "logEntries": entries})


def _snapshot(info: r.SnapshotInfo) -> Json:
    return {"snapshotID": info.snapshot_id, "names": info.names}


@_at("POST ~/snapshots")
async def create_snapshot(request: Control) -> None:
    options.refuse_others(request.given, "name", "memory")
    if request.given.get("memory") is False:
        raise unsupported("mode='filesystem'", "take a full snapshot")
    info = await request.call(ops.CreateSnapshot, name=request.given.get("name"))
    request.ids += (info.snapshot_id,)
    request.reply(_snapshot(info), 201)


@_at("GET /snapshots")
async def list_snapshots(request: Control) -> None:
    found, name = [], request.query("name")
    with contextlib.suppress(SandboxNotFoundException):
        found = await _all(request.host, ops.ListSnapshots(limit=1000, sandbox_id=request.query("sandboxID")))
    wanted = (one for one in found if not name or name in (one.snapshot_id, *one.names))
    request.reply_page(
        {f"{one.created_at.timestamp():.6f}-{one.snapshot_id}": one for one in wanted}, _snapshot
    )


async def delete_snapshot(request: Control) -> None:
    found = await _snapshot_id(request.host, request.path_kwargs["id"])
    if not found or not (await request.host.call(ops.DeleteSnapshot(snapshot_id=found))).done:
        raise NotFoundException("There is no such template or snapshot", "list them to see their names")
    request.reply(None, 204)


class Absent(Control):
    """The parts of E2B's service that aren't sandboxes."""

    def initialize(self) -> None:  # type: ignore[override]
        pass

    async def answer(self) -> None:
        part = self.path_kwargs["part"]
        raise unsupported(
            part, "use `Template.build` of a newer client" if part == "templates" else "do without"
        )
