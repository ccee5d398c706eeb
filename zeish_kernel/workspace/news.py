"""Says where a machine's changes have gone, for a model that can't look at the host."""

from __future__ import annotations

from collections import defaultdict

from zeish_kernel.workspace import policy, reports, review
from zeish_kernel.workspace.host_tree import HostTree


def report(host: HostTree, written: str) -> list[str]:
    """Of all since the last report, and of the guest's path `written` even if it is as it was."""
    project, layout = host.project, host.project.layout
    news, host.news = host.news, {}
    places = defaultdict[str, list[str]](list)
    path = written.removeprefix(f"{layout.guest_root}/")
    if written and (path in project.view or path in news):
        news.setdefault(path, True)
    elif written:
        places["Only in this machine, and not on the user's computer"].append(written)
    for path, was_file in news.items():
        own, held = project.own.get(path), project.held.get(path)
        if held and not held.is_folder:
            why = policy.WHY.get(held.why, "")
            places[f"Held for the user to review, and not in the project ({why})"].append(
                layout.from_notebook(path)
            )
        elif own and not own.is_folder:
            places["In the user's project"].append(layout.from_notebook(path))
        elif was_file and not own:
            places["No longer in the user's project, or held"].append(layout.from_notebook(path))
    lines = [f"{place}: {reports.some(paths)}" for place, paths in places.items()]
    waiting = [
        one for one in review.listing(project, for_guest=True) if project.may_move(project.held[one.path])
    ]
    if waiting:
        changes = reports.some([f"{one.verb} {layout.from_notebook(one.path)}" for one in waiting])
        lines.append(
            f"Awaiting the user, in {layout.from_notebook(layout.out)}/ (`zeish changes`): {changes}"
        )
    return lines
