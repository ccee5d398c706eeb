"""Takes a machine's changes out. Every name, size and byte here is a hostile guest's word."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from typing import IO

from zeish_guest.workspace import content
from zeish_guest.workspace.content import Patch
from zeish_guest.workspace.tree import parent
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.fields import Answer
from zeish_kernel.base.tasks import to_the_end
from zeish_kernel.errors import GuestError
from zeish_kernel.workspace import inbound, policy
from zeish_kernel.workspace.entries import Change
from zeish_kernel.workspace.parties import Say
from zeish_kernel.workspace.peer import Peer
from zeish_kernel.workspace.reports import Meter
from zeish_kernel.workspace.transfer import Offer, Transfer, nonsense

_STAYS = {"special": "not a plain file", "environment": "an environment", "git": "git's own folder"}
_SILENCE = 120
_UNASKED_RATE = 5 << 20
"""Bytes a second that one file may cost a running cell."""
_BUNDLE_SECONDS = 10
"""How long a dataset that keeps changing waits for a pause."""


async def fetch(
    peer: Peer, files: Mapping[str, tuple[int, content.Sums]], spool: IO[bytes], progress: Say
) -> dict[str, Patch]:
    """Of each file, with at most this size, what its sums lack. One that has changed since its listing is left out."""
    patches, meter = {}, Meter(progress, "Copying files out", sum(size for size, _ in files.values()))
    with peer.machine.open("tree.read", 8 << 20) as channel:
        await channel.send({"files": [[path, sums] for path, (_, sums) in files.items()]})
        paths, patch = iter(files), Patch(spool)
        path = next(paths, None)
        while path is not None:
            try:
                async with asyncio.timeout(patience(_SILENCE)):
                    data, blobs = await channel.receive()
            except TimeoutError:
                raise GuestError(
                    "The guest has stopped sending its files", cure="restart the kernel"
                ) from None
            for row, blob in zip(Answer(data).each("pieces", list), blobs, strict=False):
                match row:
                    case [0, "busy" | "failed"] if path is not None:
                        pass
                    case [int(at), "more" | "end" as state] if path is not None and (blob or state == "end"):
                        if not patch.size <= at <= files[path][0] - len(blob):
                            raise nonsense()
                        patch.add(at, blob)
                        if state == "more":
                            continue
                        patches[path] = patch
                    case _:
                        raise nonsense()
                path, patch = next(paths, None), Patch(spool)
            if not blobs:
                raise nonsense()
            meter.add(sum(map(len, blobs)))
    return patches


class Outbound:
    def __init__(self, peer: Peer) -> None:
        self._peer, self._host = peer, peer.host
        self._held: set[str] = set()
        self._rests: dict[str, float] = {}
        """When a large file may go unasked again."""
        self._bundles: dict[str, tuple[float, int]] = {}
        """Since when each has been changing, and a hash of its last changes."""
        self.is_deferring = False
        """Something waits that can go without any news from the guest."""
        self.has_merged = False
        """A file has got the host's lines, and so is no longer as it was listed."""
        self.was_overtaken = False

    async def take(self, reply: Answer, progress: Say, *, asked: bool) -> set[str]:
        """Returns the changes that are still to come out. Unless it is `asked`, what is still being written waits."""
        peer = self._peer
        offer = Offer.of(reply, self._host.project.layout.out, self._host.objection)
        skipped = {path: _STAYS.get(why, _STAYS["special"]) for path, why in reply.table("skipped").items()}
        skipped |= {path: why for path, why in offer.refused.items() if parent(path) not in offer.refused}
        await peer.agree({path: peer.base.get(path, "") for path in offer.refused}, "listed")
        left = set(offer.changes)
        self.is_deferring = self.has_merged = self.was_overtaken = False
        if left:
            await self._host.measure()
            with self._host.spool() as spool:
                await self._take(offer, left, skipped, spool, progress, asked)
        peer.tell(skipped, lambda names, why: f"Not copied out: {names} ({why}).")
        return left

    async def _take(
        self,
        offer: Offer,
        left: set[str],
        skipped: dict[str, str],
        spool: IO[bytes],
        progress: Say,
        asked: bool,
    ) -> None:
        peer, transfer = self._peer, Transfer(self._peer, offer, skipped)
        await peer.in_round(transfer.plan)
        for path in [
            path for path, top in transfer.conflicts.items() if path == top and offer.was.get(path) == path
        ]:
            if (theirs := self._host.project.view.get(path)) and await inbound.append(peer, path, theirs):
                del transfer.conflicts[path], transfer.changes[path]
                self.has_merged = self.is_deferring = True
        if not asked and (unready := self._unready(transfer.changes) & transfer.changes.keys()):
            self.is_deferring = True
            transfer.leave(unready)
        files = await asyncio.to_thread(transfer.wanted)
        patches = await fetch(peer, files, spool, progress) if files else {}
        if asked and (busy := files.keys() - patches.keys()):
            skipped |= dict.fromkeys(
                busy, "still being written: it follows when the writing or the transaction ends"
            )
        transfer.leave(files.keys() - patches.keys())
        now = time.monotonic()
        self._rests = {path: due for path, due in self._rests.items() if due > now}
        for path, patch in patches.items():  # comparing a block costs less than moving it
            if (cost := patch.size / 20 + sum(piece[2] for piece in patch.pieces)) > _UNASKED_RATE:
                self._rests[path] = now + cost / _UNASKED_RATE

        async def land() -> None:
            versions = await peer.in_round(lambda project: transfer.land(project, patches))
            await peer.agree(versions, "listed", facts=peer.stand())
            left.difference_update(versions)

        if transfer.changes or transfer.versions:
            await to_the_end(land())  # an interrupt must not part the host's files from the base
        self._held.update(transfer.held)
        self.was_overtaken = transfer.was_overtaken

    def tell_of_held(self) -> None:
        """Only once a cell has ended, as a temporary file is gone by then."""
        held, paths, self._held = self._host.project.held, self._held, set()
        reasons = {
            path: entry.why
            for path in paths
            if (entry := held.get(path)) and entry.why not in ("", "copy", "branch")
        }
        self._peer.tell(reasons, self._say_held)

    def _say_held(self, names: str, why: str) -> str:
        layout = self._host.project.layout
        return (
            f"Held in {layout.from_notebook(layout.out)}/: {names} ({policy.WHY[why]}). "
            "Kernels see it. To apply it, use the panel or `zeish changes`."
        )

    def _unready(self, changes: Mapping[str, Change]) -> set[str]:
        project, now, parts = self._host.project, time.monotonic(), dict[str, list[str]]()
        for path, change in changes.items():
            project.bundles.see(path, bool(change.entry and change.entry.is_folder))
        for path in changes:
            parts.setdefault(project.bundles.around(path, project.layout.folder), []).append(path)
        unready, last = {path for path, due in self._rests.items() if due > now}, self._bundles
        self._bundles = {}
        for bundle in filter(None, parts):
            state = hash(frozenset((path, changes[path].entry) for path in parts[bundle]))
            since, before = last.get(bundle, (now, None))
            if state != before and now < since + _BUNDLE_SECONDS:
                self._bundles[bundle] = since, state
                unready.update(parts[bundle])
        return unready
