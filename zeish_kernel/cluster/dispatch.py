"""One fork in the gateway: it readies the nodes that can run it, and hands each task to Ray."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.race import first
from zeish_kernel.base.sizes import format_size
from zeish_kernel.base.tasks import Tasks, log
from zeish_kernel.cluster import worker
from zeish_kernel.cluster.fleet import ANSWER_SECONDS, Fleet, Host, Member, gist
from zeish_kernel.cluster.node_agent import NodeAgent
from zeish_kernel.cluster.pipe import Pipe
from zeish_kernel.cluster.records import Closed, Job, Notice, Ready, Report
from zeish_kernel.cluster.transfer_endpoint import Transfer, TransferEndpoint
from zeish_kernel.errors import HostError, ZeishError
from zeish_kernel.fork.clone import Outcome, Task
from zeish_kernel.fork.pool import clone_share
from zeish_kernel.store import transfer
from zeish_kernel.store.records import Ref
from zeish_kernel.store.store import new_id

ATTEMPTS = 4
"""An item that takes its node down with it must not do so to all of them."""
_WORTH_SAYING = 256 << 20
_RUN_CLONE: Any = ray.remote(worker.run_clone)


@dataclass
class _Progress:
    begun: bool = False
    delivered: bool = False


class Dispatch:
    def __init__(self, fleet: Fleet, job: Job, pipe: Pipe) -> None:
        self._fleet = fleet
        self._job = job
        self._pipe = pipe
        self._id = new_id()
        hardware = job.node.manifest.platform.hardware
        self._cpus, self._memory = hardware.vcpus, clone_share(hardware.memory)
        self._members: list[Member] = []
        self._permits: dict[Member, str] = {}
        """Of the members that have the snapshot."""
        self._objections: dict[Host, str] = {}
        self._shipments: list[Transfer] = []
        self._sending: list[asyncio.Task[ZeishError | None]] = []
        self._unfinished = 0
        self._announced = False
        self._slots = asyncio.Semaphore(0)
        self._interrupted = asyncio.Event()
        self._deserted = asyncio.Event()
        self._work = Tasks()

    async def serve(self) -> None:
        # Nothing is sent before `Ready`, so the pipe can only end: the user has interrupted.
        if await first(self._survey(), self._pipe.receive()):
            return
        if not self._members:
            raise self._nobody()
        await self._fleet.home.ask(TransferEndpoint.hold, self._job.node.id)
        await self._pipe.send(Ready(sum(self._fit(member.host) for member in self._members)))
        if passed := {host: why for host, why in self._objections.items() if host.cpus}:
            self._say(f"Passed over {_summary(passed)}.")
        try:
            for member in self._members:
                self._work.spawn(self._employ(member))
            while record := await self._pipe.receive():
                self._work.spawn(self._run(record) if isinstance(record, Task) else self._interrupt())
        finally:
            # After an ordinary end they go on, or a slow node would never catch up with short forks.
            if self._unfinished or self._interrupted.is_set():
                for sending in self._sending:
                    sending.cancel()
            await self._work.cancel()
            await asyncio.gather(*map(self._close, self._members))
        await self._pipe.send(Closed(sum(shipment.moved for shipment in self._shipments)))

    def _say(self, text: str) -> None:
        self._work.spawn(self._pipe.send(Notice(text)))

    def _nobody(self) -> HostError:
        return HostError(
            f"No node of the Ray cluster can run this snapshot. Passed over {_summary(self._objections)}",
            "add a node with this host's VMM and CPU, or run the fork on this host",
        )

    def _fit(self, host: Host) -> int:
        return int(
            min(host.cpus // self._cpus, host.memory // self._memory, self._job.settings["max_clones"])
        )

    async def _survey(self) -> None:
        await asyncio.gather(*map(self._consider, await self._fleet.hosts()))

    async def _consider(self, host: Host) -> None:
        if not self._fit(host):
            needs = f"{self._cpus} of Ray's CPUs and {format_size(self._memory)} of its memory"
            self._objections[host] = f"a clone needs {needs}"
            return
        member = self._fleet.member(host)
        try:
            async with asyncio.timeout(patience(ANSWER_SECONDS)):
                await member.greet()
                objection = await member.ask(NodeAgent.objection, self._job)
        except ZeishError as error:
            objection = error.summary or "it didn't answer"
        except TimeoutError:
            objection = "it didn't answer"
        if objection:
            self._objections[host] = objection
        else:
            self._members.append(member)

    async def _employ(self, member: Member) -> None:
        """Send the snapshot, and let tasks go there until the node is lost."""
        try:
            self._sending.append(sending := self._fleet.tasks.spawn(self._ship(member)))
            if failure := await asyncio.shield(sending):
                raise failure
            permit = await member.ask(NodeAgent.open, self._id, self._job.node.id)
            self._permits[member] = permit
            for _ in range(self._fit(member.host)):
                self._slots.release()
            await member.lost.wait()
            del self._permits[member]
            why = "it was lost"
            self._say(f"Node {member.host.name} was lost. Its unfinished items run again on the others.")
        except Exception as error:  # whatever it is, the tasks must not wait for this node
            self._permits.pop(member, None)
            why = error.summary if isinstance(error, ZeishError) else repr(error)
            self._say(f"Passed over {_summary({member.host: why})}.")
        self._objections[member.host] = why
        if all(other.host in self._objections for other in self._members):
            self._deserted.set()

    async def _ship(self, member: Member) -> ZeishError | None:
        """Returns why it failed, which nobody may be left to hear."""
        shipment, node = Transfer(self._fleet.home, member, self._announce), self._job.node
        self._shipments.append(shipment)
        try:
            async with member.receiving, self._fleet.shipping:
                # A template holds nothing of the user's, so it stays on the node for later kernels.
                if template := await self._fleet.store.call(transfer.template_of, self._fleet.store, node):
                    await shipment.move(template, [Ref("", "template", f"cluster-{template}")])
                await shipment.move(node.id)
        except ZeishError as error:
            return error
        except OSError as error:
            return HostError(str(error))
        return None

    def _announce(self, size: int) -> None:
        if size >= _WORTH_SAYING and not self._announced:
            self._announced = True
            self._say(f"Sending {format_size(size)} to each node that lacks it, once.")

    async def _interrupt(self) -> None:
        self._interrupted.set()
        asked = (member.ask(NodeAgent.interrupt, self._id) for member in self._permits)
        await asyncio.gather(*asked, return_exceptions=True)  # a node that fails has no clone to interrupt

    async def _close(self, member: Member) -> None:
        with contextlib.suppress(ZeishError):  # a dead node agent's clean-up process does it
            await member.ask(NodeAgent.close, self._id)
            self._fleet.tidy(member)

    async def _run(self, task: Task) -> None:
        """Exactly one report with an outcome is sent."""
        self._unfinished += 1
        try:
            failure = await self._deliver(task)
        except Exception as error:
            log.error("A clone's task failed", exc_info=error)
            failure = Outcome.failed("HostError", f"The clone's node failed ({gist(error)}): see Ray's logs.")
        if failure:
            self._unfinished -= 1
            await self._pipe.send(Report(task.index, "", [], worker.pack(failure)))

    async def _deliver(self, task: Task) -> Outcome | None:
        """Returns an outcome only if no node gave one."""
        for attempt in range(ATTEMPTS):
            progress = _Progress()
            admitted = not await first(self._slots.acquire(), self._interrupted.wait(), self._deserted.wait())
            try:
                if self._interrupted.is_set():
                    return Outcome.not_started()
                if self._deserted.is_set():
                    return Outcome.failed("HostError", str(self._nobody()))
                while not self._permits and not self._deserted.is_set() and not self._interrupted.is_set():
                    await asyncio.sleep(0.1)  # those that were ready are lost, and others still receive
                if self._permits and not self._interrupted.is_set():
                    await self._attempt(task, dict(self._permits), progress)
            finally:
                if admitted:
                    self._slots.release()
            if progress.delivered:
                return None
            # Ray takes a moment to learn that a node is dead.
            await first(asyncio.sleep(0.5 * 2**attempt), self._interrupted.wait())
        return Outcome.failed(
            "CloneDied", f"The clone was lost with its Ray worker {ATTEMPTS} times: check the nodes' memory."
        )

    async def _attempt(self, task: Task, permits: dict[Member, str], progress: _Progress) -> None:
        permit_of = {member.host.id: permit for member, permit in permits.items()}
        # Ray's own retry would go on with the second clone's output where the first one's stopped.
        reports = _RUN_CLONE.options(
            num_cpus=self._cpus,
            memory=self._memory,
            label_selector={"ray.io/node-id": f"in({','.join(sorted(permit_of))})"},
            max_retries=0,
            _generator_backpressure_num_objects=4,
        ).remote(self._job, task, permit_of)
        try:
            await first(self._relay(reports, progress), self._hopeless(list(permits), progress))
        except RayError as error:
            if isinstance(error, RayTaskError):  # our own code failed, and would again
                raise
        finally:
            if not progress.delivered:
                ray.cancel(reports)

    async def _relay(self, reports: Any, progress: _Progress) -> None:
        async for reference in reports:
            report: Report = await reference
            progress.begun = True
            progress.delivered = report.outcome is not None
            self._unfinished -= progress.delivered
            if report.messages or report.outcome:
                await self._pipe.send(report)
            if progress.delivered:
                return

    async def _hopeless(self, members: list[Member], progress: _Progress) -> None:
        """Ends when Ray would keep the task waiting for ever, or for longer than the user wants."""

        async def all_lost() -> None:
            for member in members:
                await member.lost.wait()

        if await first(all_lost(), self._interrupted.wait()) and progress.begun:
            await all_lost()


def _summary(objections: dict[Host, str]) -> str:
    """Each reason once, however many nodes give it."""
    hosts = defaultdict(list)
    for host, why in objections.items():
        hosts[why].append(host.name)
    return "; ".join(
        f"node {names[0]}{f' and {len(names) - 1} more' if names[1:] else ''} ({why})"
        for why, names in list(hosts.items())[:5]
    )
