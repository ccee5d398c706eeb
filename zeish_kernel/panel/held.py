"""Answers the panel's list of held changes. It runs where the project is, so no guest and no server can apply one."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from zeish_kernel.base.fields import Fields
from zeish_kernel.base.tasks import as_error
from zeish_kernel.errors import RequestRefused
from zeish_kernel.kernel.message import PANEL_REQUEST, Json, Message, refusal
from zeish_kernel.workspace import Workspace

if TYPE_CHECKING:
    from zeish_kernel.workspace.host_tree import HostTree

T = TypeVar("T")
_OPS = ("held", "held_diff", "held_apply", "held_discard", "held_grant")
_WATCH_SECONDS, _POLL_SECONDS = 20, 0.5
_MOST_GROUPS, _MOST_DIFFS = 200, 50


def is_asked_for(message: Message) -> bool:
    return message.kind == PANEL_REQUEST and message.content.get("op") in _OPS


async def answer(workspace: Workspace, request: Message) -> Message:
    try:
        return request.reply({"status": "ok", "value": await _serve(workspace, Fields(request.content))})
    except Exception as failure:
        return request.reply(refusal(as_error(failure)))


async def _serve(workspace: Workspace, fields: Fields) -> Json:
    if (op := fields.text("op")) == "held":
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WATCH_SECONDS):
                while fields.optional("version") == _version(workspace):
                    await asyncio.sleep(_POLL_SECONDS)
    version, host = _version(workspace), workspace.host
    if not host:
        return {"version": version, "count": 0, "groups": [], "mode": "none", "root": ""}
    serve = {"held": _list, "held_diff": _diff, "held_grant": _grant}.get(op, _settle)
    return {"version": version, **await asyncio.to_thread(_locked, host, lambda: serve(host, fields))}


def _version(workspace: Workspace) -> str:
    project = workspace.host and workspace.host.project
    return f"{id(project)} {project.reviews} {project.settings.workspace}" if project else "none"


def _locked(host: HostTree, work: Callable[[], T]) -> T:
    with host.current():
        return work()


def _list(host: HostTree, fields: Fields) -> Json:
    from zeish_kernel.workspace import review, rules

    groups = review.groups(held := review.listing(host.project))
    rows = [
        {
            "id": name,
            "path": rules.printable(group[0].group if group[1:] else group[0].path),
            "verb": group[0].verb if len({one.verb for one in group}) == 1 else "change",
            "why": min(group, key=lambda one: one.why == review.TOGETHER).why,
            "count": len(group),
        }
        for name, group in itertools.islice(groups.items(), _MOST_GROUPS)
    ]
    project = host.project
    return {
        "count": len(held),
        "groups": rows,
        "mode": project.settings.workspace,
        "root": str(project.layout.root),
    }


def _diff(host: HostTree, fields: Fields) -> Json:
    from zeish_kernel.workspace import review

    group = review.named(host.project, [fields.text("id")])
    lines = review.table(group[:_MOST_DIFFS], host.project, diffs=True)
    return {"text": "\n".join(lines + review.table(group[_MOST_DIFFS:], host.project, diffs=False))}


def _settle(host: HostTree, fields: Fields) -> Json:
    from zeish_kernel.workspace import review

    shown = review.named(host.project, fields.texts("ids", _MOST_GROUPS))
    review.settle(host, shown, apply=fields.text("op") == "held_apply")
    return {}


def _grant(host: HostTree, fields: Fields) -> Json:
    from zeish_kernel.settings import sources

    project = host.project
    if project.layout.broad:
        raise RequestRefused(
            "A home or system folder can't be granted", "give the notebook a folder of its own"
        )
    sources.set_for_project(project.layout.root, "workspace", "direct")
    project.settings.workspace = "direct"
    project.refresh(everything=True)
    return {}
