"""What a cell can ask of the workspace: `%upload`, `%download`, `%changes` and `--collect`."""

from __future__ import annotations

import posixpath
import time

from zeish_guest.workspace import content
from zeish_guest.workspace.tree import ancestors, join, within
from zeish_kernel.base.fields import Answer
from zeish_kernel.base.sizes import format_size
from zeish_kernel.errors import RequestRefused
from zeish_kernel.workspace import inbound, outbound, reports, review, rules
from zeish_kernel.workspace.entries import LEAST_CHARGE, Change, Entry
from zeish_kernel.workspace.file_sync import FileSync
from zeish_kernel.workspace.landing import Landing
from zeish_kernel.workspace.layout import DOWNLOADS
from zeish_kernel.workspace.parties import Guest, Say
from zeish_kernel.workspace.peer import Peer
from zeish_kernel.workspace.project import MOST_ENTRIES, Project
from zeish_kernel.workspace.rules import shown
from zeish_kernel.workspace.transfer import Offer

_MOST_SHOWN = 100


async def upload(sync: FileSync, machine: Guest, wanted: str, say: Say) -> str:
    """`wanted` is an absolute path of the guest's, which the magic makes of the user's."""
    (rounds, lazy_files), project = sync.of(machine), sync.host.project
    await sync.sync(machine, say)
    peer, wanted = rounds.peer, posixpath.normpath(wanted)
    if project.trouble or not within(wanted, peer.root):
        outside = f"{shown(wanted)} is outside the workspace", "move it in, or widen `workspace_root`"
        raise RequestRefused(project.trouble) if project.trouble else RequestRefused(*outside)
    path, view = wanted[len(peer.root) + 1 :], project.view.copy()
    # What isn't beside the notebook may have been named from the root.
    tops = (top for top in (path, path.removeprefix(f"{project.layout.folder}/")) if not top or top in view)
    if (top := next(tops, None)) is None:
        raise RequestRefused(
            f"The workspace has no file at {shown(path)}",
            "check the name. A hidden file or a credential enters only if `workspace_admit` lists it",
        )
    files = {path: entry.size for path, entry in view.items() if within(path, top) and entry.is_file}
    for gate in [gate for gate in peer.gates if within(gate, top) or within(top, gate)]:
        await lazy_files.fetch(f"{gate}/")
    async with sync.lock:
        await inbound.upload(peer, files, say)
    for placeholder in await inbound.placeholders(peer):
        if placeholder[1] in files:
            await lazy_files.fetch(*placeholder)
    if missing := files.keys() - (peer.base.keys() - {row[1] for row in await inbound.placeholders(peer)}):
        raise RequestRefused(f"{reports.some(missing)} didn't arrive", "see above for why")
    return f"Uploaded {reports.count(len(files))} ({format_size(sum(files.values()))})."


async def download(sync: FileSync, machine: Guest, path: str, say: Say) -> str:
    """What is part of the tree is on the host already."""
    await sync.sync(machine, say)
    peer = sync.of(machine)[0].peer
    rows = await _find(peer, {"path": path})  # which may wait at a gate, and that for the lock
    async with sync.lock:
        if not (saved := await _save(peer, rows, DOWNLOADS, say)):
            raise RequestRefused(
                "Nothing was downloaded", f"name a plain file, or a folder of them, not {shown(path)}"
            )
    place = sync.host.project.layout.root / posixpath.commonpath(list(saved))
    return f"Downloaded {reports.count(len(saved))} ({format_size(sum(saved.values()))}) to {place}."


async def collect(sync: FileSync, clone: Guest, globs: list[str], index: int, say: Say) -> None:
    peer = sync.of(clone)[0].peer
    async with sync.lock:
        if not await _save(
            peer,
            await _find(peer, {"globs": globs}),
            f"fork-{index}",
            lambda text: say(f"Clone {index}: {text}"),
        ):
            say(
                f"A clone gave no file for --collect {reports.some(globs)}: it takes only what the clone wrote."
            )


async def written(sync: FileSync, clone: Guest) -> list[str]:
    offer = Offer.of(await sync.of(clone)[0].peer.changes(), "")
    paths = (path for path, entry in offer.changes.items() if entry and entry.is_file)
    return [sync.host.project.layout.from_notebook(path) for path in sorted(paths)[:20]]


async def _find(peer: Peer, what: dict[str, object]) -> list[list[object]]:
    layout = peer.host.project.layout
    reply = await peer.call("find", {**what, "cwd": join(layout.guest_root, layout.folder)})
    return Answer(reply.data).each("files", list)


async def _save(peer: Peer, rows: list[list[object]], folder: str, say: Say) -> dict[str, int]:
    """Copy what was found into a folder of the output folder. Returns the sizes, by source."""
    project = peer.host.project
    out, places = await peer.on_host(lambda project: (project.layout.out, MOST_ENTRIES - len(project.own)))
    room = project.settings.workspace_quota - project.written[out]
    files, sources, saved, skipped = dict[str, tuple[int, content.Sums]](), {}, {}, {}
    for row in rows:
        match row:
            case [str(path), str(name), int(size)] if size >= 0:
                source = f"{out}/{folder}/{name}"
                cost = max(size, LEAST_CHARGE) + LEAST_CHARGE * sum(
                    a not in project.own for a in ancestors(source)
                )
                if folder == DOWNLOADS and path in project.view:
                    saved[project.view[path].source] = size
                elif why := rules.objection(name) or (
                    (cost > room or len(files) > places // 2) and "past `workspace_quota`"
                ):
                    skipped[path] = why
                else:
                    files[path], sources[path], room = (size, []), source, room - cost
    with content.spool(peer.host.project.scratch) as spool:
        patches = await outbound.fetch(peer, files, spool, say) if files else {}

        def write(project: Project) -> None:
            now = time.time_ns()
            changes = {
                sources[p]: Change(Entry(0o100644, 0, now, by=out, made=True), patch)
                for p, patch in patches.items()
            }
            (landing := Landing(project)).fence()
            landing.carry_out(changes, dict.fromkeys(changes, ""), {})
            saved.update({source: change.patch.size for source, change in changes.items() if change.patch})
            for source, error in landing.failed.items():
                del saved[source]
                skipped[source] = str(error.strerror)

        if patches:
            await peer.on_host(write)
    skipped |= dict.fromkeys(files.keys() - patches.keys(), "it couldn't be read, or is being written")
    for why, paths in reports.by_reason(skipped):
        say(f"Not copied out: {reports.some(paths)} ({why}).")
    return saved


async def changes(sync: FileSync, machine: Guest, option: str, say: Say) -> str:
    await sync.sync(machine, say)

    def text(project: Project) -> str:
        held = review.listing(project, for_guest=True)
        lines = review.table(held[:_MOST_SHOWN], project, diffs=bool(option), for_guest=True)
        more = [f"and {len(held) - _MOST_SHOWN:,} more"] if len(held) > _MOST_SHOWN else []
        ending = "Apply or discard them in the history panel, or with `zeish changes` in a terminal."
        return "\n".join([*lines, *more, ending])[: 1 << 20] if held else "No change is held."

    return await sync.of(machine)[0].peer.on_host(text)
