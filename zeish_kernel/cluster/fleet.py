"""The cluster's nodes, as the gateway sees them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.tasks import Tasks
from zeish_kernel.base.version import VERSION
from zeish_kernel.cluster.node_agent import NodeAgent
from zeish_kernel.cluster.records import Fetch
from zeish_kernel.cluster.transfer_endpoint import LocalPort, Transfer, TransferEndpoint
from zeish_kernel.errors import HostError, SnapshotNotFound, ZeishError
from zeish_kernel.store.store import Store

P = ParamSpec("P")
T = TypeVar("T")
ANSWER_SECONDS = 60
_SHIPMENTS_AT_ONCE = 8
_NODE_AGENT: Any = ray.remote(NodeAgent)


def gist(error: BaseException) -> str:
    """The line of one of Ray's long errors that says what happened."""
    lines = str(getattr(error, "cause", None) or error).strip().splitlines() or [type(error).__name__]
    causes = [line for line in lines if "Error: " in line]
    return (causes[-1] if causes else lines[0]).strip().rstrip(".")[:200]


@dataclass(frozen=True)
class Host:
    """A live node. `node` means a snapshot in the rest of this package."""

    id: str
    name: str
    cpus: float
    memory: float


class Member:
    """A host's node agent."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.lost = asyncio.Event()
        self.receiving = asyncio.Lock()
        """Two forks at once would otherwise both send what they share."""
        here = NodeAffinitySchedulingStrategy(host.id, soft=False)
        self._actor = _NODE_AGENT.options(num_cpus=0, max_concurrency=64, scheduling_strategy=here).remote()

    async def ask(self, method: Callable[Concatenate[Any, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            answer: T = await getattr(self._actor, method.__name__).remote(*args, **kwargs)
        except RayError as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, ZeishError):
                raise error.cause from None
            raise HostError(
                f"Node {self.host.name} failed ({gist(error)})", "check it, and try again"
            ) from None
        return answer

    async def greet(self) -> None:
        """Raises unless it runs the gateway's own release, whose records it must understand."""
        theirs = await self.ask(NodeAgent.release)
        if theirs != VERSION:
            raise HostError(f"It has zeish-kernel {theirs}", f"install {VERSION} there")

    async def watch(self) -> None:
        with contextlib.suppress(ZeishError):
            await self.ask(NodeAgent.live)
        self.lost.set()
        ray.kill(self._actor)


class Fleet:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.home = LocalPort(TransferEndpoint(store))
        self.shipping = asyncio.Semaphore(_SHIPMENTS_AT_ONCE)
        self._members: dict[str, Member] = {}
        self.tasks = Tasks()
        """Work that outlasts the fork that began it."""

    async def hosts(self) -> list[Host]:
        nodes: Callable[[], list[dict[str, Any]]] = ray.nodes
        return [
            Host(
                node["NodeID"],
                f"{node['NodeName']} ({node['NodeID'][:8]})",
                node["Resources"].get("CPU", 0),
                node["Resources"].get("memory", 0),
            )
            for node in await asyncio.to_thread(nodes)
            if node["Alive"]
        ]

    def member(self, host: Host) -> Member:
        """Its node agent starts at the first call, and again if it has died."""
        if host.id not in self._members or self._members[host.id].lost.is_set():
            self._members[host.id] = Member(host)
            self.tasks.spawn(self._members[host.id].watch())
        return self._members[host.id]

    def tidy(self, member: Member) -> None:
        """Have a node fsync and collect, off the timed path."""

        async def chore() -> None:
            with contextlib.suppress(ZeishError):  # the next fork, or the clean-up process, tries again
                await member.ask(NodeAgent.tidy)

        self.tasks.spawn(chore())

    async def fetch(self, request: Fetch) -> None:
        member = await self._keeper(request)
        await Transfer(member, self.home).move(request.node_id)
        await asyncio.to_thread(self.store.sync)
        with contextlib.suppress(ZeishError):  # its copy ages out
            await member.ask(NodeAgent.forget, request.node_id)
        self.tidy(member)

    async def _keeper(self, request: Fetch) -> Member:
        """Every node is asked, since Ray gives one a new id when it restarts."""

        async def look(member: Member) -> Member | None:
            with contextlib.suppress(ZeishError, TimeoutError):
                async with asyncio.timeout(patience(ANSWER_SECONDS)):
                    await member.greet()
                    if await member.ask(TransferEndpoint.has, request.node_id):
                        return member
            return None

        hosts = [host for host in await self.hosts() if host.cpus and request.host in ("", host.id)]
        looks = [asyncio.create_task(look(self.member(host))) for host in hosts]
        try:
            for answer in asyncio.as_completed(looks):
                if member := await answer:
                    return member
        finally:
            for task in looks:
                task.cancel()
        raise SnapshotNotFound(
            f"Snapshot {request.node_id[:8]} was kept on a Ray node, and no live node has it now",
            "start that node again with the same ZEISH_HOME, or run the fork again",
        )
