"""Sends a machine the host's changes. Large files go as placeholders, and large folders as gates."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from typing import IO, Any

from zeish_guest.workspace import content
from zeish_guest.workspace.content import BLOCK, SMALL
from zeish_guest.workspace.tree import ancestors, parent, renamed, within
from zeish_kernel.base.fields import Answer
from zeish_kernel.base.tasks import to_the_end
from zeish_kernel.errors import GuestError
from zeish_kernel.workspace import kinds, reports
from zeish_kernel.workspace.entries import Entry, grown_from, is_same_file, version_of
from zeish_kernel.workspace.parties import Say
from zeish_kernel.workspace.peer import Peer
from zeish_kernel.workspace.project import Project
from zeish_kernel.workspace.reports import Meter
from zeish_kernel.workspace.rules import shown

Step = tuple[dict[str, Any], Entry | None]
Due = Mapping[str, Entry | None]
Turn = Callable[[], contextlib.AbstractAsyncContextManager[object]]
"""Held for each part of a transfer that may have to wait."""
AT_ONCE = 400
"""About how many new entries a cell waits for. The folders with the rest get gates."""
_FOLDER_COST = 4
_BATCH = 100
_WITH_CONTENT = 1 << 20
"""How much content a cell waits for."""


def gates(new: Mapping[str, Entry], start: str) -> set[str]:
    """The new folders to leave for later. Shallow and small ones are made first, and so is the kernel's `start`."""
    if len(new) <= AT_ONCE:
        return set()
    cost, inside = Counter[str](), defaultdict(list)
    for path, entry in new.items():
        cost[parent(path)] += _FOLDER_COST if entry.is_folder else 1
        if entry.is_folder:
            inside[parent(path) if parent(path) in new else ""].append(path)
    chosen, left, queue = set(), AT_ONCE, deque([""])
    while queue:
        if within(start, folder := queue.popleft()) or cost[folder] <= max(left, _FOLDER_COST):
            left -= cost[folder]
            queue += sorted(inside[folder], key=cost.__getitem__)
        else:
            chosen.add(folder)
    return chosen


def _leave_out(peer: Peer, project: Project, due: dict[str, Entry | None]) -> None:
    """The largest go first, so that one huge file doesn't cost the code beside it."""
    if (excess := project.size - project.settings.workspace_limit) <= 0 or peer.base.keys() >= due.keys():
        return
    for size, path in sorted(
        ((e.size, p) for p, e in project.view.items() if p not in peer.base), reverse=True
    ):
        if excess <= 0 or not size:
            break
        excess -= size
        peer.left_out.add(path)
        due.pop(path, None)


def _due(peer: Peer, project: Project, paths: Collection[str]) -> dict[str, Entry | None]:
    view, base = project.view, peer.base
    due = {path: view.get(path) for path in paths if version_of(view.get(path)) != base.get(path, "")}
    peer.left_out.difference_update(paths)
    _leave_out(peer, project, due)
    return due


def _step(path: str, entry: Entry) -> dict[str, Any]:
    step = {"path": path, "version": entry.version, "mode": entry.mode & 0o777, "mtime": entry.mtime}
    return {**step, "owner": entry.owner} if entry.owner else step


def _steps(peer: Peer, due: Due, later: Collection[str], budget: int) -> list[Step]:
    """Removals come first. A folder that a file is still to be moved out of is removed or replaced last."""

    def moved(version: str) -> tuple[str, ...]:
        return (*version.split(".")[:2], *version.split(".")[3:])

    base, largest = peer.base, SMALL if not budget else 0
    for size in sorted(entry.size for entry in due.values() if entry and budget):
        if (budget := budget - size) < 0:
            largest = min(largest, size - 1)
            break
        largest = size
    gone = {moved(base[p]): p for p, entry in due.items() if not entry and base.get(p, "").count(".") > 2}
    steps, sources = list[Step](), set[str]()
    for path, entry in sorted((path, entry) for path, entry in due.items() if entry):
        step = _step(path, entry)
        if entry.is_folder:
            step["op"] = "gate" if path in later else "folder"
        elif entry.target:
            step |= {"op": "link", "target": entry.target}
        elif path not in base and (source := gone.pop(moved(entry.version), None)):
            step |= {"op": "move", "from": source}
            sources.add(source)
        else:
            step["op"] = "placeholder" if entry.size > largest else "file"
            step |= {"size": entry.size, "same": is_same_file(base.get(path, ""), entry.version)}
        steps.append((step, entry))
    last = {folder for source in sources for folder in ancestors(source)}
    removed = sorted((path for path, entry in due.items() if not entry and path not in sources), reverse=True)
    removals: list[Step] = [({"op": "remove", "path": path, "version": ""}, None) for path in removed]
    early, late = list[Step](), list[Step]()
    for one in (*removals, *steps):
        (late if one[0]["path"] in last and one[0]["op"] != "folder" else early).append(one)
    return early + late


async def move_folders(peer: Peer) -> dict[str, str]:
    """Rename what the user has, before the machine lists its changes, so that those and its processes follow."""

    async def move(moves: dict[str, str]) -> dict[str, str]:
        reply = Answer((await peer.call("move", {"moves": moves})).data)
        done = {old: moves[old] for old in reply.each("moved", str) if old in moves}
        paths = {old: new for old in peer.base if (new := renamed(old, done)) != old}
        peer.record(dict.fromkeys(paths, "") | {new: peer.base[old] for old, new in paths.items()})
        peer.pending.update(paths, paths.values())
        peer.gates = {renamed(gate, done) for gate in peer.gates}
        peer.unmovable = moves.items() - done.items()
        return done

    moves = await peer.on_host(peer.renamed_folders) if peer.base else {}
    return await to_the_end(move(moves)) if moves else {}


async def update(peer: Peer, unsettled: Collection[str], progress: Say) -> None:
    """Send what differs, apart from what lies behind gates and the paths that the machine has changed too."""

    def plan(project: Project) -> list[Step]:
        paths = {path for path in peer.pending | peer.waiting if not peer.is_gated(path)}
        peer.pending.clear()
        due = _due(peer, project, paths)
        new = {path: entry for path, entry in due.items() if entry and path not in peer.base}
        later = gates(new, project.layout.folder)
        due = {path: entry for path, entry in due.items() if not later or later.isdisjoint(ancestors(path))}
        peer.waiting = set(due)
        return _steps(
            peer, {p: entry for p, entry in due.items() if p not in unsettled}, later, _WITH_CONTENT
        )

    steps = await peer.in_round(plan)
    meter = Meter(progress, "Copying the workspace in", len(steps), reports.count)
    for at in range(0, len(steps), _BATCH):
        await _send(peer, steps[at : at + _BATCH], progress)
        meter.add(_BATCH)


async def open_gate(peer: Peer, gate: str, progress: Say, turn: Turn) -> None:
    """Fill the folder behind a gate, and lift that."""
    paths = await peer.on_host(lambda project: sorted(path for path in project.view if within(path, gate)))
    meter = Meter(progress, f"Copying {shown(gate)}/ in", len(paths), reports.count)
    due: Due = {}
    for at in range(0, len(paths) + 1, _BATCH):
        async with turn():
            if gate not in peer.gates:
                return
            due = due or await peer.on_host(lambda project: _due(peer, project, paths))
            some = {
                path: due[path] for path in paths[at : at + _BATCH] if path in due and path not in peer.base
            }
            await _send(peer, _steps(peer, some, (), 0), progress, gate, lift=at + _BATCH > len(paths))
        meter.add(_BATCH)
    peer.pending.update(
        await peer.on_host(lambda project: [p for p in project.view if within(p, gate)]), paths
    )


async def upload(peer: Peer, paths: Collection[str], progress: Say) -> None:
    """Send these files although they are past the limit."""
    due = {path: peer.host.project.view.get(path) for path in paths if path in peer.left_out}
    peer.left_out.difference_update(due)
    await _send(peer, _steps(peer, due, (), 0), progress)


async def append(peer: Peer, path: str, entry: Entry) -> bool:
    """Add the lines that the host has added to a file. A machine takes a project's only while it has that open."""

    def load() -> dict[str, Any]:
        with peer.host.project.reading(entry) as (file, _):
            sums, text = (
                content.sums(file, size),
                file.read(entry.size - size).decode(errors="surrogateescape"),
            )
        return {**_step(path, entry), "op": "append", "size": size, "sums": sums, "text": text}

    size = grown_from(peer.base.get(path, ""), entry)
    if size and kinds.is_lines(path) and entry.size - size <= _WITH_CONTENT:
        with contextlib.suppress(OSError):
            await _send(peer, [(await asyncio.to_thread(load), None)], peer.say)
    return peer.base.get(path) == entry.version


async def _send(
    peer: Peer, steps: list[Step], progress: Say, gate: str | None = None, *, lift: bool = False
) -> None:
    failed: dict[str, str] = {}
    ready, blobs = list[dict[str, Any]](), list[bytes]()

    def load() -> None:
        for step, entry in rest:
            try:
                if entry and step["op"] == "file":
                    with peer.host.project.reading(entry) as (file, size):
                        data = file.read(min(size, 16 * _WITH_CONTENT))
                    blobs.append(data)
                ready.append(step)
            except OSError as error:
                failed[step["path"]] = _reason(error)

    async def apply() -> None:
        reply = await peer.call("apply", {"steps": ready, "gate": gate, "lift": lift}, *blobs)
        _arrived(peer, ready, Answer(reply.data).table("failed"), failed)
        peer.gates -= {gate} if lift else set()

    rest = []
    for step, entry in steps:
        if entry and step.get("same") and peer.host.adds_lines and await append(peer, step["path"], entry):
            continue
        has_old = entry and step["op"] == "placeholder" and step["path"] in peer.base
        if not (entry and has_old and await _patch(peer, step, entry, progress, failed)):
            rest.append((step, entry))
    await asyncio.to_thread(load)
    if ready or lift:
        await to_the_end(apply())  # an interrupt must not part the two copies of the base
    peer.tell(
        {path: why for path, why in failed.items() if why},
        lambda names, why: f"Not copied in: {names} ({shown(why)}).",
    )


def _reason(error: OSError) -> str:
    """None for what passes by itself."""
    return "" if error.errno in (errno.EBUSY, errno.ENOENT) else os.strerror(error.errno or 0)


def _arrived(
    peer: Peer, steps: list[dict[str, Any]], refused: Mapping[str, str], failed: dict[str, str]
) -> None:
    for step in steps:
        if (path := step["path"]) in refused:
            failed[path] = refused[path]
            peer.waiting.update(filter(None, [path, step.get("from")]))
            continue
        peer.record({path: step["version"], step.get("from", ""): ""})
        peer.waiting -= {path, step.get("from")}
        peer.beside.pop(path, None)
        peer.has_lazy |= step["op"] in ("gate", "placeholder")
        if step["op"] != "folder":
            (peer.gates.add if step["op"] == "gate" else peer.gates.discard)(path)


@contextlib.asynccontextmanager
async def _reading(peer: Peer, entry: Entry) -> AsyncIterator[tuple[IO[bytes], int]]:
    async with peer.host.open_files, contextlib.AsyncExitStack() as stack:
        yield await to_the_end(asyncio.to_thread(stack.enter_context, peer.host.project.reading(entry)))


async def _patch(
    peer: Peer, step: dict[str, Any], entry: Entry, progress: Say, failed: dict[str, str]
) -> bool:
    """Send a large file only what it lacks. False if the machine would rather have a placeholder."""
    meter = Meter(progress, f"Copying {shown(step['path'])} in", entry.size)
    with peer.machine.open("tree.patch", 64 << 20) as channel:
        await channel.send({**step, "op": "file"})
        if "sums" not in (reply := (await channel.receive()).data):
            return False
        theirs = [row for row in Answer(reply).each("sums", list) if list(map(type, row)) == [int, int]]

        async def finish() -> None:
            await channel.send({"offset": size}, b"")
            _arrived(peer, [step], Answer((await channel.receive()).data).table("failed"), failed)

        try:
            async with _reading(peer, entry) as (file, size):
                pieces = content.pieces(file, size, theirs)
                while piece := await asyncio.to_thread(next, pieces, None):
                    await channel.send({"offset": piece[0]}, piece[1])
                    meter.add(len(piece[1]))
            await to_the_end(finish())
        except OSError as error:
            failed[step["path"]] = _reason(error)
    return True


async def fill(
    peer: Peer, key: str, path: str, version: str, progress: Say, turn: Callable[[], Awaitable[None]]
) -> None:
    """Send a placeholder its content. The guest names the file, so that must be one that enters."""
    if not (entry := await peer.on_host(lambda _: peer.host.find(path, version))):
        raise FileNotFoundError(errno.ENOENT, "it is no longer in the workspace")
    meter = Meter(progress, f"Copying {shown(path)} in", entry.size)
    with peer.machine.open("tree.fill") as channel:
        await channel.send({"key": key})
        async with _reading(peer, entry) as (file, _):
            while piece := await asyncio.to_thread(file.read, BLOCK):
                await channel.send({}, piece)
                meter.add(len(piece))
                await turn()
        await channel.send({})
        await channel.receive()


async def placeholders(peer: Peer) -> list[list[str]]:
    """The key, the path and the version of each."""
    rows = Answer((await peer.call("pending")).data).each("placeholders", list)
    if any(list(map(type, row)) != [str] * 3 for row in rows):
        raise GuestError("The guest's list of placeholders makes no sense", cure="restart the kernel")
    return rows
