"""One tenant's host: what its clients may choose, and how much they may take."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from zeish_kernel.api import operations as ops
from zeish_kernel.api import records as r
from zeish_kernel.api.exceptions import CapacityException, InvalidArgumentException
from zeish_kernel.api.shared_settings import DEFAULT_SERVER, SHARED
from zeish_kernel.base.sizes import format_size
from zeish_kernel.errors import SettingsError, StoreFull
from zeish_kernel.kernel import execution
from zeish_kernel.kernel.spares import Spares
from zeish_kernel.network.policy import Policy
from zeish_kernel.sandboxes import Host
from zeish_kernel.sandboxes.host import handles
from zeish_kernel.sandboxes.log import KEY
from zeish_kernel.sandboxes.origin import Origin
from zeish_kernel.sandboxes.templates.storage import give_way
from zeish_kernel.server.keys import DEFAULT_TENANT, Quota
from zeish_kernel.server.limits import Limits
from zeish_kernel.settings import Settings
from zeish_kernel.store import limit, saved
from zeish_kernel.store.records import Node, Ref
from zeish_kernel.store.store import Store

T = TypeVar("T")
_NO_QUOTA = 1 << 42
_MOST_ENTRIES = 1000


@dataclass
class Shared:
    """What all of a server's tenants have in common."""

    name: str
    base: Settings
    limits: Limits
    own_key: str
    store: Store
    spares: Spares
    quota: Callable[[str], Quota]
    hosts: dict[str, ServerHost] = field(default_factory=dict)


class ServerHost(Host):
    """Its clients hold a key, but may reach nothing of the server's host that its settings don't give."""

    trusts_caller = False

    def __init__(self, shared: Shared, tenant: str) -> None:
        # A name has no `@` and no `:`, so no realm's glob takes in another's scopes.
        name = shared.name if tenant == DEFAULT_TENANT else f"{shared.name}:{tenant}"
        self.suffix = "" if name == DEFAULT_SERVER else f"@{name}@"
        """What sets its stored names apart from those of other tenants and servers."""
        super().__init__(shared.store, "api" + self.suffix, shared.spares)
        self.tenant = tenant
        self._kernels = f"remote{self.suffix}-*"
        """A glob of its remote kernels' scopes and keys."""
        self._shared, limits = shared, shared.limits
        self.hidden = (shared.own_key,)
        self.pauses_on_stop, self.capacity = limits.pauses_on_stop, limits.machines
        self.largest_message, self.connections = limits.message, limits.descriptors.connections
        self._reserved = self._reserved_memory = 0
        """Of machines that are starting, or are no sandbox's."""
        self._storing = asyncio.Lock()
        self._putting_away = 0

    @property
    def machines(self) -> int:
        return self._reserved + len(self.ending) + sum(box.session.running for box in self.boxes.values())

    @property
    def memory(self) -> int:
        """A kernel has reserved what its settings ask for, and a restore may have given it more."""
        reserved = {name: box.session.runtime.settings.memory or 0 for name, box in self.kernels.items()}
        ending = sum(box.info.memory_mb << 20 for box in self.ending.values())
        running = sum(
            max(0, box.session.machine.platform.hardware.memory - reserved.get(name, 0))
            for name, box in (self.boxes | self.kernels).items()
            if box.session.running
        )
        return self._reserved_memory + ending + running

    @property
    def quota(self) -> Quota:
        return self._shared.quota(self.tenant)

    @property
    def _free_on_server(self) -> int:
        return self.capacity - sum(host.machines for host in self._shared.hosts.values())

    def fitting(self, memory: int) -> float:
        quota = self.quota
        by_memory = (quota.memory - self.memory) // memory if quota.memory else math.inf
        return min(self._free_on_server, (quota.machines or math.inf) - self.machines, by_memory)

    @contextlib.contextmanager
    def room_for(self, count: int, memory: int) -> Iterator[None]:
        quota, cure = self.quota, "kill or pause a sandbox"
        if count and quota.machines and self.machines + count > quota.machines:
            cause = f"This tenant may run {quota.machines} machines, and has {self.machines}"
            raise CapacityException(f"{cause} with {count} more asked for", cure)
        if memory and quota.memory and self.memory + memory > quota.memory:
            cause = f"This tenant's machines may have {format_size(quota.memory)} of memory together"
            asked = f"and have {format_size(self.memory)} with {format_size(memory)} more asked for"
            raise CapacityException(f"{cause}, {asked}", f"{cure}, or ask for less `memory`")
        # Each machine has a bound of its own. This one is for those that have ended, with room for one fork's results.
        if count and (unread := self.unread.size) > (self.machines + 2) * execution.LIMIT:
            raise CapacityException(
                f"This tenant's clients have left {format_size(unread)} of cells' output unread",
                "read those answers, or close their connections",
            )
        if count and count > self._free_on_server:
            cause = f"The server is at capacity: it has no room for {count} more of its"
            raise CapacityException(f"{cause} {self.capacity} machines", f"{cure}, or try again later")
        self._reserved, self._reserved_memory = self._reserved + count, self._reserved_memory + memory
        try:
            yield
        finally:
            self._reserved, self._reserved_memory = self._reserved - count, self._reserved_memory - memory

    @property
    def storage(self) -> int:
        return self.quota.storage or self._shared.base.snapshot_quota

    async def stored(self, parent: Node | None = None, *, automatic: bool = True) -> dict[str, int]:
        """As `saved.sizes` has it, with its templates' files and its volumes under the empty id."""
        scopes = self.scopes, self._kernels
        sizes = await self.store.call(saved.sizes, self.store, scopes, parent, automatic=automatic)
        sizes[""] += await self.store.call(self.templates.stored_bytes) + await self.volumes.stored()
        return sizes

    async def room_to_store(self) -> float:
        """With that of its automatic snapshots, which the next call makes give way."""
        await self._make_room()
        return self.storage - sum((await self.stored(automatic=False)).values())

    async def _make_room(
        self, size: int = 0, parent: Node | None = None, replaced: Collection[str] = ()
    ) -> None:
        """For `size` more on that `parent`, which may make as much of the snapshots that are `replaced` needless."""
        while True:
            sizes = await self.stored(parent)
            used, freed = sum(sizes.values()), min(size, sum(sizes.get(one, 0) for one in replaced))
            if (lack := used + size - freed - self.storage) < 0:
                return
            if size - freed >= self.storage or not await self._give_way(lack):
                needed = f", and this needs {format_size(size)} more" * bool(size)
                raise StoreFull(
                    f"This tenant may store {format_size(self.storage)}. It has {format_size(used)}{needed}",
                    "delete snapshots, paused sandboxes, templates or volumes, or ask for a larger quota",
                )

    async def _give_way(self, lack: int) -> bool:
        """Its builds' caches go first, and then its kernels' old undo history. Returns whether anything went."""
        return await give_way(self) or await self.store.call(limit.give_way, self.store, self._kernels, lack)

    @contextlib.asynccontextmanager
    async def storing(self, size: int, parent: Node, refs: Sequence[Ref]) -> AsyncIterator[None]:
        """A save that is the server's doing is never refused, since the machine would be lost."""
        if self.stopping or self._putting_away:
            yield
            return
        pauses = (box.last_pause for box in self.boxes.values() if box.last_pause)
        last = [pause.ref for pause in pauses if pause.other_ref in refs]
        async with self._storing:
            await self._make_room(size, parent, await self.store.call(saved.targets, self.store, last))
            yield

    async def put_away(self) -> None:
        """It has lost its last key. What it runs is saved, and ends."""
        self._putting_away += 1
        try:
            for build in self.templates.running:
                self.building[build].cancel()
            kernels = list(self.kernels.values())
            for kernel in kernels:
                if kernel.shut_down:
                    kernel.shut_down()
            await asyncio.gather(self.pause_all(), *(asyncio.shield(one.session.finished) for one in kernels))
        finally:
            self._putting_away -= 1

    def still_allowed(self, origin: Origin) -> Origin:
        """The server's `network` may have become narrower since the pause."""
        if "network" not in origin.settings:
            return origin
        policy, kept = Policy.parse(self._shared.base.network), list[str]()
        for entry in Settings(network=origin.settings["network"]).network:
            with contextlib.suppress(SettingsError):
                kept += policy.narrowed([entry])
        return replace(origin, settings={**origin.settings, "network": kept or ["none"]})

    async def call(self, operation: ops.Operation[T]) -> T:
        if getattr(operation, "public_ports", None) and self._shared.limits.public_traffic == "never":
            raise InvalidArgumentException(
                "This server opens no sandbox's ports to the public",
                "leave `allowPublicTraffic` out, and send the traffic token with each request",
            )
        return await super().call(operation)

    def is_public(self, sandbox_id: str) -> bool:
        found = self.boxes.get(sandbox_id) or self.paused.get(sandbox_id)
        return bool(found and found.origin.public_ports and self._shared.limits.public_traffic != "never")

    def settings(self, origin: Origin) -> Settings:
        base, limits, key = self._shared.base, self._shared.limits, self._shared.own_key
        chosen = Settings(**base.trait_values())
        chosen.envs, chosen.secrets, chosen.env_file, chosen.data_folders = (), (), "", ()
        for name, value in origin.settings.items():
            if name not in SHARED and (name, value) != ("workspace", "none"):
                raise SettingsError(
                    f"A client can't set `{name[:80]}` on a server", f"use {', '.join(SHARED)}"
                )
            setattr(chosen, name, value)
        chosen.workspace, chosen.workspace_root, chosen.snapshot, chosen.snapshot_scope = "none", "", "", ""
        chosen.memory, chosen.vcpus = chosen.memory or base.memory, chosen.vcpus or base.vcpus
        chosen.snapshot_quota = _NO_QUOTA  # the tenant's takes its place
        for name, most in (("memory", limits.memory), ("vcpus", limits.vcpus), ("disk", base.disk)):
            if (getattr(chosen, name) or 0) > most:
                shown = most if name == "vcpus" else format_size(most)
                raise SettingsError(f"This server allows `{name}` up to {shown}", "ask for less")
        for entry in chosen.envs:
            if "=" not in entry:
                raise SettingsError(
                    "A server reads none of its own variables for `envs`", f"send {entry}=value"
                )
            if (key and key in entry) or KEY.search(entry):
                raise SettingsError(
                    "`envs` holds a key of the server's, which must not enter a guest", "leave it out"
                )
        for secret in chosen.secrets:
            if not secret.value:
                raise SettingsError(
                    "A server reads none of its own variables for `secrets`",
                    f"send the value of {secret.name}",
                )
        if len(chosen.network) > _MOST_ENTRIES:
            raise SettingsError(f"`network` may have {_MOST_ENTRIES} entries", "use ranges and wildcards")
        try:
            chosen.network = Policy.parse(base.network).narrowed(chosen.network)
        except SettingsError as error:
            cure = error.cure or f"choose none, or a part of {', '.join(base.network)}"
            raise SettingsError(error.cause, cure) from None
        chosen.mask_envs()
        return chosen


@handles(ops.GetUsage)
async def usage(host: ServerHost, operation: ops.GetUsage) -> r.Usage:
    sizes, quota = await host.stored(), host.quota
    machines = host.machines, min(quota.machines or host.capacity, host.capacity)
    storage = sum(sizes.values()), host.storage
    snapshots = {snapshot: size for snapshot, size in sizes.items() if snapshot}
    return r.Usage(host.tenant, *machines, host.memory, quota.memory, *storage, snapshots)
