"""Sends one machine its files: the few before a cell, and the rest when it asks or has nothing to do."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

from zeish_guest import wire
from zeish_kernel.base.fields import Answer
from zeish_kernel.errors import MachineError
from zeish_kernel.workspace import beneath, plan, reports
from zeish_kernel.workspace.host_files import HostFiles, named_by
from zeish_kernel.workspace.layout import ancestors, parent, within
from zeish_kernel.workspace.parties import Guest
from zeish_kernel.workspace.plan import Delivery, Given, Versions
from zeish_kernel.workspace.reports import Meter, Say
from zeish_kernel.workspace.rules import shown

Step = dict[str, Any]
Turn = Callable[[], Awaitable[None]]
"""Returns when a transfer may go on."""

_PIECE = 256 * 1024
_BATCH = 100
_WITH_CONTENT = 1 << 20
"""How much content a cell waits for. The larger files arrive as placeholders."""
_SMALL = 32 * 1024
"""Behind a gate, a file up to this size costs less than its placeholder and a later request would."""


async def at_once() -> None:
    """The turn of a transfer that something waits for."""


class Inbound:
    def __init__(self, host_files: HostFiles, machine: Guest, born: int, *, move: bool) -> None:
        self.host_files = host_files
        self.machine = machine
        self._record_args = {"root": host_files.layout.guest_root, "born": born, "move": move}
        self._given: Given | None = None
        self._learning = asyncio.Lock()
        self._generation = -1
        self._refused = False
        """The guest couldn't take something, as on a full disk, so the next cell tries again."""
        self._reported: set[str] = set()
        self.has_pending = True
        """It may have placeholders or gates."""
        self.noted: set[tuple[str, str]] = set()
        """What the user has been told about a file that comes out, and need not hear again."""
        self.beside: dict[tuple[str, str], tuple[str, str]] = {}
        """By a path and the version that the guest knows there: the name and version of its own beside the user's."""

    async def given(self) -> Given:
        async with self._learning:
            if not self._given:
                args = self._record_args
                reply = await self.machine.call("workspace.record", args, limit=wire.MAX_MESSAGE >> 2)
                fields = Answer(reply.data)
                versions = {path: Versions.parse(text) for path, text in fields.table("versions").items()}
                given = Given(fields.text("root", 4096), fields.whole("born") or 0, versions)
                given.gates, given.unsent = set(fields.each("gates", str)), set(fields.each("unsent", str))
                for path in (*versions, *(f"{gate}/" for gate in given.gates)):
                    while (
                        path := parent(path[:4096])
                    ) in self.host_files.folders and path not in given.folders:
                        given.folders.add(path)
                self._given = given
            return self._given

    async def update(self, say: Say) -> None:
        """Bring the machine up to the offer, apart from what lies behind gates."""
        host_files = self.host_files
        if self._generation == (generation := host_files.generation) and not self._refused:
            return
        self._generation, self._refused = -1, False
        given = await self.given()
        steps, files = await asyncio.to_thread(self._plan, given)
        budget, largest = _WITH_CONTENT, 0
        for size in sorted(file.entry.size for file in files):
            if (budget := budget - size) < 0:
                break
            largest = size
        meter = Meter(say, "Copying the workspace in", len(files), reports.count)
        await self._send(steps, files, largest - (budget < 0 and size == largest), say, meter)
        self._generation = generation

    def _plan(self, given: Given) -> tuple[list[Step], list[Delivery]]:
        host_files = self.host_files
        in_reach = {"", *(path for path in host_files.folders if not given.gate_over(path))}
        paths = [
            path
            for path in host_files.own.files.keys() | host_files.outputs.keys()
            if parent(path) in in_reach
        ]
        new = plan.missing(host_files, given, paths)
        folders = (self._folders_for(new) & in_reach) - given.folders
        later = Given(gates=plan.gates(new, folders, given, host_files.layout.folder))
        in_reach = {path for path in in_reach if not later.gate_over(path)}
        files = plan.deliveries(host_files, given, (path for path in paths if parent(path) in in_reach))
        steps = [{"op": "remove", "path": path} for path in plan.removals(host_files, given)]
        gone = sorted(given.folders - host_files.folders, reverse=True)
        steps += [{"op": "remove folder", "path": path} for path in gone]
        steps += [{"op": "folder", "path": path} for path in sorted(folders & in_reach)]
        steps += [{"op": "gate", "path": path} for path in sorted(later.gates)]
        return steps, files

    def _folders_for(self, paths: Iterable[str]) -> set[str]:
        """Not all on offer: the folder of a result that was rewound must stay away with it."""
        return self.host_files.bare_folders | ancestors(paths)

    async def open_gate(self, gate: str, say: Say, turn: Turn) -> None:
        """Fill the folder behind a gate, and lift that."""
        host_files, given = self.host_files, await self.given()
        await host_files.refresh()
        generation = host_files.generation
        paths = sorted(
            path for path in host_files.own.files.keys() | host_files.outputs.keys() if within(path, gate)
        )
        files = await asyncio.to_thread(plan.deliveries, host_files, given, paths)
        folders = sorted(
            path for path in self._folders_for(file.path for file in files) if within(path, gate)
        )
        steps = [{"op": "folder", "path": path} for path in folders]
        meter = Meter(say, f"Copying {shown(gate)}/ in", len(files), reports.count)
        await self._send(steps, files, _SMALL, say, meter, gate, turn)
        await self.machine.call("workspace.lift", {"gate": gate})
        given.gates.discard(gate)
        if host_files.generation != generation:
            self._generation = -1

    async def fill(self, key: str, source: str, say: Say, turn: Turn) -> None:
        """Send a placeholder its content. The guest names the source, so that must be on offer."""
        await self.host_files.refresh()
        entry, is_later = self.host_files.redeem(source)
        if not entry:
            raise FileNotFoundError(0, "it is no longer in the workspace")
        name = shown(named_by(source))
        if is_later:
            say(
                f"{name} has its present content: the earlier one had not entered this machine when it was saved."
            )
        meter = Meter(say, f"Copying {name} in", entry.size)
        with (
            beneath.read(self.host_files.layout.root, entry.source) as file,
            self.machine.open("workspace.fill") as to,
        ):
            await to.send({"key": key})
            while piece := await asyncio.to_thread(file.read, _PIECE):
                await to.send({}, piece)
                meter.add(len(piece))
                await turn()
            await to.send({})
            await to.receive()

    async def placeholders(self) -> dict[str, str]:
        """Their sources, by key."""
        reply = await self.machine.call("workspace.pending", limit=wire.MAX_MESSAGE >> 2)
        return Answer(reply.data).table("sources")

    async def upload(self, files: Sequence[Delivery], say: Say) -> int:
        """Returns how many arrived."""
        self._reported.clear()
        meter = Meter(say, "Copying in", len(files), reports.count)
        return len(files) - await self._send([], files, _SMALL, say, meter)

    async def _send(
        self,
        steps: list[Step],
        files: Sequence[Delivery],
        largest: int,
        say: Say,
        meter: Meter,
        gate: str | None = None,
        turn: Turn = at_once,
    ) -> int:
        """Files above `largest` go as placeholders. Returns how many things failed."""
        failed: dict[str, str] = {}
        for at in range(0, len(steps) + len(files), _BATCH):
            await turn()
            some = files[max(0, at - len(steps)) : max(0, at + _BATCH - len(steps))]
            more, blobs = await asyncio.to_thread(self._load, some, largest, failed)
            if refused := await self.apply(steps[at : at + _BATCH] + more, blobs, gate):
                failed |= refused
                self._refused = True
            meter.add(len(some))
        news = {path: why for path, why in failed.items() if path not in self._reported}
        self._reported.update(news)
        reports.by_reason(say, "Not copied in", news)
        return len(failed)

    def _load(
        self, files: Iterable[Delivery], largest: int, failed: dict[str, str]
    ) -> tuple[list[Step], list[bytes]]:
        steps, blobs = [], []
        for path, entry, versions in files:
            step = {
                "path": path,
                "version": str(versions),
                "mtime": entry.mtime,
                "executable": entry.executable,
            }
            try:
                if entry.target:
                    step |= {"op": "link", "target": entry.target}
                elif entry.size > largest:
                    step |= {
                        "op": "placeholder",
                        "size": entry.size,
                        "source": self.host_files.token(path, entry),
                    }
                    if step["source"] != entry.source:
                        self.host_files.promised[path] = entry.version
                else:
                    with beneath.read(self.host_files.layout.root, entry.source) as file:
                        blobs.append(file.read(entry.size))
                    step["op"] = "file"
                steps.append(step)
            except FileNotFoundError:
                pass
            except OSError as error:
                failed[path] = os.strerror(error.errno or 0)
        return steps, blobs

    async def apply(
        self, steps: list[Step], blobs: Sequence[bytes] = (), gate: str | None = None
    ) -> dict[str, str]:
        """Returns the paths that failed, each with its reason."""
        # An interrupt must not part the two records, so this goes on without its caller.
        task = self.machine.tasks.spawn(self._apply(steps, blobs, gate))
        await asyncio.wait([task])
        if task.cancelled():
            raise self.machine.died.result()
        return task.result()

    async def _apply(self, steps: list[Step], blobs: Sequence[bytes], gate: str | None) -> dict[str, str]:
        try:
            given = await self.given()
            args = {"steps": steps, "gate": gate}
            reply = await self.machine.call("workspace.apply", args, *blobs, seconds=600)
            failed = Answer(reply.data).table("failed")
        except MachineError as error:
            return dict.fromkeys((step["path"] for step in steps), error.summary)
        for step in steps:
            op, path = step["op"], step["path"]
            self.has_pending |= op in ("gate", "placeholder")
            if path in failed:
                continue
            if "version" in step:
                given.versions[path] = Versions.parse(step["version"])
                if parent(path) not in given.folders:
                    given.folders |= ancestors([path])
            elif op == "remove":
                given.versions.pop(path, None)
            elif op == "remove folder":
                given.folders.discard(path)
            elif op in ("folder", "gate"):
                given.folders.add(path)
                if op == "gate":
                    given.gates.add(path)
        return failed
