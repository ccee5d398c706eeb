"""After a restore under `add`: puts the notebook's outputs back to the versions that the machine has."""

from __future__ import annotations

import asyncio

from zeish_kernel.base.tasks import to_the_end
from zeish_kernel.workspace import reports
from zeish_kernel.workspace.host_files import HostFiles
from zeish_kernel.workspace.inbound import Inbound
from zeish_kernel.workspace.ledger import Written
from zeish_kernel.workspace.outbound import Outbound
from zeish_kernel.workspace.output_folder import OutputFolder
from zeish_kernel.workspace.plan import Given, Versions
from zeish_kernel.workspace.reports import Say
from zeish_kernel.workspace.tree import Entry

_WITHDRAWN = "withdrawn"
"""In the ledger, as the version of an output that a restore took away. One that the user deleted stays deleted."""


async def rewind(inbound: Inbound, say: Say) -> None:
    """Call it before the machine is brought up to date, which would hide what it had."""
    host_files, given = inbound.host_files, await inbound.given()
    await host_files.refresh()
    wanted, undone = _plan(host_files, given)
    given.unsent.clear()
    outbound = Outbound(inbound, say, rewinding=True)
    aside = outbound.set_aside

    def withdraw() -> None:
        folder = OutputFolder(host_files.layout, host_files.ledger)
        for path in undone:
            aside[path] = folder.set_aside(source := host_files.layout.source_of(path), path)
            host_files.ledger.note(source, Written(_WITHDRAWN, True, host_files.layout.out))

    try:
        if undone:
            await to_the_end(asyncio.to_thread(withdraw))
        if wanted:
            await outbound.results(wanted)
    finally:
        if aside:
            names, kept = (
                list(map(host_files.layout.from_notebook, side)) for side in (aside, aside.values())
            )
            say(f"Put back: {reports.some(names)}. What was there is kept as {reports.some(kept)}.")


def _plan(host_files: HostFiles, given: Given) -> tuple[list[str], list[str]]:
    """The files to take from the machine, and those whose copy in the output folder is simply to go."""
    layout, ledger = host_files.layout, host_files.ledger

    def is_ours(entry: Entry) -> bool:
        return bool(ledger.find(entry.source, entry.version))

    written = {layout.place_of_source(source) or source for source in ledger.rows(layout.out)}
    wanted, undone = [], []
    for path in sorted((written & given.versions.keys()) | given.unsent):
        heard, own, out = given.versions.get(path, Versions()), host_files.own.files.get(path), None
        if (found := host_files.outputs.get(path)) and not (own and own.mtime > found.mtime):
            out = found
        later = [
            entry
            for entry, version in ((own, heard.own), (out, heard.out))
            if entry and entry.version != version
        ]
        edited = not all(map(is_ours, later))
        has_only_own = later == [out] and not heard.out
        withdrawn = heard.out and not out and ledger.find(layout.source_of(path), _WITHDRAWN)
        if path in given.unsent:
            wanted.append(path)  # the host has never had it
        elif out and out in later and is_ours(out) and (edited or has_only_own):
            undone.append(path)  # the machine has the user's own file, or is about to get it
        elif not edited and (later or withdrawn):
            wanted.append(path)
    return wanted, undone
