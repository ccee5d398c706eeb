"""Keeps the workspace in step around a command or a file call, as a session does around a cell."""

from __future__ import annotations

from zeish_kernel.errors import ZeishError
from zeish_kernel.machine.machine import Machine
from zeish_kernel.sandboxes.box import Box


async def before(box: Box) -> Machine:
    await box.live.workspace.catch_up(box.machine)
    return box.machine


async def before_copy(box: Box) -> None:
    """What a background process has written so far is this sandbox's change, and not each copy's too."""
    if box.origin.volume_mounts:
        await box.live.workspace.catch_up(box.machine, both_ways=True)


async def after(box: Box, machine: Machine) -> None:
    try:
        await box.session.workspace.sync(machine)
    except ZeishError as error:
        box.session.runtime.notify(f"The files are not all out yet. {error}")


async def notes(box: Box, errors: str = "") -> str:
    """What the workspace has had to say, and what it can add to these errors. Each line ends in a newline."""
    session, lines = box.session, list[str]()
    if session.workspace.in_use:
        lines, session.runtime.notices[:] = [*session.runtime.notices], []
        lines += filter(None, [errors and await session.workspace.explain(errors)])
    return "".join(f"{line}\n" for line in lines)
