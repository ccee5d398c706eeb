"""Decides which changes land in the project, and which are held. A mode is a row of `_own_reason`."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping

from zeish_guest.workspace.sqlite import JOURNALS
from zeish_guest.workspace.tree import CACHES, ancestors, name_of, parent, within
from zeish_kernel.workspace import kinds, rules
from zeish_kernel.workspace.entries import Entry
from zeish_kernel.workspace.project import Project

TOGETHER = "together"
LITTER = (CACHES[0], ".DS_Store")
"""What a folder may be deleted with."""
WHY = {
    "changed": "it changes a file of yours",
    "deleted": "it deletes a file of yours",
    "renamed": "it is a file of yours under another name",
    "joins": "it adds to a dataset of yours",
    TOGETHER: "it belongs with another held change",
    "code": "it is code",
    "pickle": "loading such a file can run code",
    "page": "a browser would run its scripts",
    "obeyed": "tools take orders from such a file",
    "unknown": "its kind isn't known to be data",
    "link": "a link could lead your tools to another file",
    "unseen": "its place is ignored, or taken by something that kernels don't see",
    "locked": "a program of yours has the file locked",
    "refused": "its place can't be written",
    "conflict": "you changed the file too",
    "copy": 'workspace = "copy" holds everything',
    "branch": "a clone of a notebook made it",
    "": "it lies in an output folder",
}


def _own_reason(project: Project, path: str, new: Entry | None) -> str:
    mode, own = project.settings.workspace, project.own.get(path)
    if mode == "copy":
        return "branch" if project.layout.trunk else "copy"
    if not own and (
        project.is_withheld(path) or project.ignores(f"{path}/" if new and new.is_folder else path)
    ):
        return "unseen"
    if new and new.is_file and not project.own.keys().isdisjoint([path + end for end in JOURNALS]):
        return "unseen"  # SQLite would take that file for its journal
    if mode == "direct":
        if new and new.target:
            leads_to = posixpath.normpath(posixpath.join(parent(path), new.target))
            is_plain = posixpath.normpath(new.target) == new.target.rstrip(
                "/"
            )  # a `..` after a link may lead anywhere
            return "" if is_plain and not rules.objection(leads_to) else "link"
        # That file marks the root, and so says whose settings hold.
        moves_root = name_of(path) == "pyproject.toml" and within(project.layout.folder, parent(path))
        return "obeyed" if moves_root and not (own and new and new.is_file) else ""
    if (
        own
        and not own.made
        and not (mode == "sync" and new and new.is_file and own.is_file and own.mode & 0o200)
    ):
        return "changed" if new else "deleted"
    if not new:
        return ""
    if mode == "add" and path.endswith(".wal") and not project.own.get(path[:-4], new).made:
        return "changed"
    if rules.is_private(path) or (new.is_folder and kinds.is_obeyed_folder(path)):
        return "obeyed"
    return "link" if new.target else "" if new.is_folder else kinds.danger(path)


def decide(project: Project, changes: Mapping[str, Entry | None], given: Mapping[str, str]) -> dict[str, str]:
    """Why each is held, or "" if it lands. `given` are reasons that are settled already.

    The result also has the paths that were held only with another, and may now land.
    """
    own, held, changes = project.own, project.held, dict(changes)
    free = {
        path for path, new in changes.items() if new is own.get(path) and (new or not project.is_lent(path))
    }
    why = {path: "" if path in free else _own_reason(project, path, new) for path, new in changes.items()}
    why |= {path: reason for path, reason in given.items() if path in why and not (reason and why[path])}
    free |= {path for path, reason in given.items() if not reason}
    if project.settings.workspace == "copy":
        return why

    def unit(path: str) -> str:
        return project.bundles.unit(path, project.layout.folder)

    def holds_others(path: str, new: Entry | None, reason: str) -> bool:
        is_of_a_folder = path in own and own[path].is_folder and (not new or not new.mode or new.is_folder)
        return reason not in ("", TOGETHER) and not is_of_a_folder

    for path, new in changes.items():
        project.bundles.see(path, bool(new and new.is_folder))
    if project.settings.workspace == "add":  # one more part changes a dataset of the user's
        bundle = {
            p: project.bundles.around(p, project.layout.folder) for p in why if not why[p] and p not in free
        }
        users = {top for top in set(bundle.values()) if top and project.has_users_data(top)}
        why |= {path: "joins" for path, top in bundle.items() if top in users and changes[path]}
    tops = tuple(
        {project.bundles.around(path, project.layout.folder) or parent(path) for path in why if held}
    )
    near = {path: entry for path, entry in held.items() if path.startswith(tops) and path not in changes}
    if near and not held.keys().isdisjoint(changes):
        freed = {unit(path) for path in changes if path in held}
        for path in [path for path, entry in near.items() if entry.why == TOGETHER and unit(path) in freed]:
            changes[path] = entry if (entry := near.pop(path)).mode else None
            why[path] = _own_reason(project, path, changes[path])
    blocked = {unit(path) for path, entry in near.items() if holds_others(path, entry, entry.why)}
    while True:
        before = dict(why)
        blocked |= {unit(path) for path, reason in why.items() if holds_others(path, changes[path], reason)}
        for path in [path for path, reason in why.items() if not reason and path not in free]:
            why[path] = (
                TOGETHER if blocked and unit(path) in blocked else _hindrance(project, path, changes, why)
            )
        if why == before:
            return why


def _hindrance(
    project: Project, path: str, changes: Mapping[str, Entry | None], why: Mapping[str, str]
) -> str:
    """An entry lands only in a folder that does, and a folder goes only with all that is in it."""
    own, new = project.own.get(path), changes[path]
    if own and own.is_folder and not (new and new.is_folder):
        if any(inner not in changes or changes[inner] or why[inner] for inner in project.tree.inside[path]):
            return "changed" if new else TOGETHER
        if project.has_unlisted(path, LITTER):
            return "unseen"
    for folder in ancestors(path) if new else ():
        if folder in project.own and project.own[folder].is_folder:
            break
        if project.is_withheld(folder):
            return "unseen"
        if why[folder] if folder in changes else folder in project.held:
            return TOGETHER
    return ""
