"""After a restore: takes the host back too, as far as the same notebook has changed it since."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from zeish_guest.workspace.tree import ancestors, renamed
from zeish_kernel.workspace import earlier
from zeish_kernel.workspace.entries import Change, entry_of, folder_of, version_of
from zeish_kernel.workspace.host_tree import HostTree, Landed
from zeish_kernel.workspace.ledger import SETTLED


def wanted(
    host: HostTree,
    base: Mapping[str, str],
    epoch: int,
    at: int,
    moved: Mapping[str, str],
    *,
    later_epochs: bool,
) -> tuple[dict[str, str], set[str]]:
    """The version that each path is to go back to, and the paths that someone else's write keeps from that.

    The machine last agreed with the host `at` that time in `epoch`. This walks back through the notebook's runs,
    in the folders where they are now.
    """
    view, versions, stopped = host.project.view, dict[str, str](), set[str]()
    written = set[str]()
    for run in host.ledger.runs(
        (host.owner, host.project.layout.out), epoch, at if later_epochs else sys.maxsize
    ):
        run = run._replace(path=renamed(run.path, moved)) if moved else run
        if run.until > at:
            written.add(run.path)
        if run.path in stopped or run.version != versions.get(run.path, version_of(view.get(run.path))):
            stopped.add(run.path)
        elif run.since > at:
            versions[run.path] = run.under
        elif epoch or run.path in base:  # nothing is deleted on the word of an earlier release's record
            versions[run.path] = base.get(run.path, "")
    # A dataset that someone else has changed since stays as it is, or it would be a mixture.
    bundles, start = host.project.bundles, host.project.layout.folder
    edited = (path for path in stopped - versions.keys() if version_of(view.get(path)) != base.get(path, ""))
    theirs = {bundles.around(path, start) for path in edited} - {""}
    spared = {
        path for path in written if path in stopped or (theirs and bundles.around(path, start) in theirs)
    }
    versions = {
        path: version
        for path, version in versions.items()
        if version != version_of(view.get(path)) and not (theirs and bundles.around(path, start) in theirs)
    }
    if any(path in view and view[path].is_folder for path in versions):  # it stays with what else is in it
        for path in [path for path in view if versions.get(path) != ""]:
            for folder in ancestors(path):
                if not folder_of(versions.get(folder, "d40755")):
                    del versions[folder]
    return versions, {p for p in spared if versions.get(p, version_of(view.get(p))) != base.get(p, "")}


def before_branch(host: HostTree, base: Mapping[str, str], owner: str, at: int) -> dict[str, str]:
    """For a copy of a notebook's clone, which alone sees what it holds: the version under each of its changes.

    With those as its base, the copy's files are its own changes again.
    """
    under, stopped = dict[str, str](), set[str]()
    for run in host.ledger.runs((owner, owner), 0, 0):
        if run.since > at or run.path in stopped:
            continue
        went_on = run.until > at and run.version != SETTLED
        if went_on or run.version == under.get(run.path, base.get(run.path, "")):
            under[run.path] = run.under
        else:  # the user has applied, discarded or replaced it
            stopped.add(run.path)
    return {path: version for path, version in under.items() if version != base.get(path, "")}


def take_back(
    host: HostTree, versions: Mapping[str, str], moved: Mapping[str, str]
) -> tuple[Landed, list[str]]:
    """Returns what it did, and the paths whose content the host no longer has."""
    project, changes, given, lacking = host.project, {}, {}, []
    back = {new: old for old, new in moved.items()}
    for path, version in sorted(versions.items()):
        own, above = (
            project.own.get(path),
            (versions.get(a, version_of(project.view.get(a))) for a in ancestors(path)),
        )
        if version and any(other and not folder_of(other) for other in above):
            continue
        if not version or version_of(own) == version:
            changes[path] = Change(own if version else None)
        elif folder_of(version):
            changes[path] = Change(entry_of(version, project.layout.out))
        elif entry := earlier.find(project, path, version) or earlier.find(
            project, renamed(path, back), version
        ):
            changes[path] = host.moved(entry, same=True)
            if not entry.made and project.settings.workspace not in ("add", "copy"):
                given[path] = ""
            elif entry.why == "renamed":
                given[path] = entry.why
        else:
            lacking.append(path)
    return host.land(changes, given, changes), lacking
