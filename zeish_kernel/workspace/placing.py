"""Decides where each file that comes out goes, and puts it there without costing the user a file."""

from __future__ import annotations

import itertools
import os
import posixpath
import stat
from contextlib import suppress
from typing import BinaryIO

from zeish_kernel.workspace import beneath, reports, rules, svg
from zeish_kernel.workspace.beneath import Draft, name_of
from zeish_kernel.workspace.inbound import Inbound
from zeish_kernel.workspace.layout import Layout, parent
from zeish_kernel.workspace.ledger import Written
from zeish_kernel.workspace.output_folder import OutputFolder
from zeish_kernel.workspace.parcels import Parcel
from zeish_kernel.workspace.plan import Versions
from zeish_kernel.workspace.reports import Say
from zeish_kernel.workspace.tree import version_of

JOURNALS = ("-wal", "-journal")
_PIECE = 1 << 20
BOTH_CHANGED = "both changed"
USERS_OWN = 'Your own file is unchanged. Set workspace = "sync" to let cells change it in place.'
MAY_RUN = (
    'A program could run such a file, so even workspace = "sync" leaves it there: copy it if you trust it.'
)
NO_PLACE = "Its place on the host is ignored, read-only or taken."


class Placing:
    """For one transfer. Its methods block."""

    def __init__(self, inbound: Inbound, say: Say, *, rewinding: bool = False) -> None:
        """While `rewinding`, each version that is replaced is set aside."""
        self._inbound, self._host_files = inbound, inbound.host_files
        self._ledger = inbound.host_files.ledger
        self._adding = self._host_files.mode == "add"
        self._say = say
        self._rewinding = rewinding
        self.diverted: dict[str, str] = {}
        """By place: why a file goes to the output folder instead."""
        self.set_aside: dict[str, str] = {}
        """By place: where the version that was replaced lies now."""

    @property
    def _layout(self) -> Layout:
        return self._host_files.layout

    @property
    def _folder(self) -> OutputFolder:
        return OutputFolder(self._layout, self._ledger)

    def route(self, parcel: Parcel, heard: Versions, *, in_place: bool) -> None:
        path = parcel.name
        why = self._obstacle(path, heard) if in_place else None
        if why:
            self.diverted[path] = why
        parcel.to = path if in_place and not why else self._layout.source_of(path)

    def _obstacle(self, path: str, heard: Versions) -> str | None:
        """Why a file may not lie in its place."""
        if not (rules.is_data(path) or (self._adding and rules.is_new_data(path))):
            return MAY_RUN
        try:
            status = beneath.status(self._layout.root, path)
        except OSError:
            return NO_PLACE
        if not self._host_files.admits(path):
            return NO_PLACE
        if status and not (stat.S_ISREG(status.st_mode) and status.st_mode & stat.S_IWUSR):
            return NO_PLACE
        if not self._may_replace(path, status, heard.own, in_place=True) or self._has_users_journal(path):
            return (USERS_OWN if rules.is_data(path) else NO_PLACE) if self._adding else BOTH_CHANGED
        return None

    def _may_replace(self, source: str, status: os.stat_result | None, heard: str, *, in_place: bool) -> bool:
        """Whether all that would be lost is a version that the guest has seen, or one that a guest wrote."""
        if not status:
            return True
        if self._adding and in_place:
            written = self._ledger.anyones(source, version_of(status))
            return bool(written and written.created)
        return version_of(status) == heard or bool(self._ledger.find(source, version_of(status)))

    def _has_users_journal(self, path: str) -> bool:
        """Such a database has changes on the host, and SQLite would apply them to any file of its name."""
        for journal in (path + suffix for suffix in JOURNALS):
            with suppress(OSError):
                status = beneath.status(self._layout.root, journal)
                if status and status.st_size and not self._ledger.find(journal, version_of(status)):
                    return True
        return False

    def replaces(self, parcel: Parcel) -> bool:
        """Otherwise the version that is there now stays too, and keeps its room."""
        old, heard = self._host_files.source(parcel.to), parcel.heard
        if not old or heard is None:
            return True
        if self._rewinding or (parcel.is_database and self._has_users_journal(parcel.to)):
            return False
        return old.version in heard or bool(self._ledger.find(parcel.to, old.version))

    def publish(self, draft: Draft, parcel: Parcel) -> None:
        # A collected or downloaded file replaces the last of its name, as the guest never hears of either.
        if (heard := parcel.heard) is None:
            draft.publish(name_of(parcel.to))
        else:
            self._divert_if_active(draft, parcel)
            self._publish_output(draft, parcel, heard)
        if self._adding:
            self._folder.ignore_in_git()

    def _divert_if_active(self, draft: Draft, parcel: Parcel) -> None:
        if parcel.in_place and parcel.name.casefold().endswith(".svg"):
            with draft.finish() as file:
                if svg.is_inert(file):
                    return
            self.diverted[parcel.name], parcel.to = MAY_RUN, self._layout.source_of(parcel.name)
            draft.move_to(parent(parcel.to))

    def _publish_output(self, draft: Draft, parcel: Parcel, heard: Versions) -> None:
        name, in_place = name_of(parcel.to), parcel.in_place
        seen = heard.own if in_place else heard.out
        old = draft.folder.status(name)
        if not in_place and self._folder.is_link(draft.folder, parcel.name):
            old = None
        if not (self._may_replace(parcel.to, old, seen, in_place=in_place) and self._clear_journals(parcel)):
            return self._publish_beside(draft, parcel, seen)
        earlier = old and self._ledger.anyones(parcel.to, version_of(old))
        if old and self._rewinding and self._is_same(draft, parcel.to):
            version = version_of(old)
        else:
            if old:
                self._make_way(parcel.to, parcel.name, version_of(old))
            version = version_of(draft.publish(name))
            created = not in_place or not old or bool(earlier and earlier.created)
            self._ledger.note(parcel.to, Written(version, created, self._layout.out, self._adding))
        parcel.heard = heard._replace(own=version) if in_place else heard._replace(out=version)
        if self._adding and in_place and self._link(parcel.name):
            parcel.heard = parcel.heard._replace(out="")

    def _is_same(self, draft: Draft, source: str) -> bool:
        with draft.finish() as new, beneath.read(self._layout.root, source) as old:
            return _equal(new, old)

    def _make_way(self, source: str, path: str, version: str) -> None:
        """Keep the version that is about to be replaced, if it is still of use."""
        written = self._ledger.anyones(source, version)
        if self._rewinding:
            self.set_aside[path] = self._folder.set_aside(source, path)
        elif self._adding and source == path and written and written.owner != self._layout.out:
            OutputFolder(self._layout.of_owner(written.owner), self._ledger).take_back(path)
        elif self._adding and self._host_files.promised.get(path) == version:
            beneath.move(self._layout.root, source, self._folder.held(path))
            self._host_files.held[path] = version

    def _link(self, path: str) -> bool:
        """Returns whether the link took the place of an older version of this output."""
        source, replaced = self._layout.source_of(path), False
        with suppress(OSError):
            status = beneath.status(self._layout.root, source)
            if replaced := bool(status and self._ledger.find(source, version := version_of(status))):
                self._make_way(source, path, version)
                self._ledger.note(source, None)
                with suppress(FileNotFoundError), beneath.Folder(self._layout.root, parent(source)) as folder:
                    folder.remove(name_of(source))
        self._folder.link(path)
        return replaced

    def _clear_journals(self, parcel: Parcel) -> bool:
        """Remove those that a guest left for an earlier version of a database. False if one is the user's."""
        if not parcel.is_database:
            return True
        if self._has_users_journal(parcel.to):
            return False
        sources = {parcel.to, self._layout.source_of(parcel.name)}
        for source, suffix in itertools.product(sources, (*JOURNALS, "-shm")):
            with suppress(FileNotFoundError), beneath.Folder(self._layout.root, parent(source)) as folder:
                status = folder.status(name := name_of(source + suffix))
                if status and self._ledger.find(source + suffix, version_of(status)):
                    folder.remove(name)
        return True

    def _publish_beside(self, draft: Draft, parcel: Parcel, seen: str) -> None:
        """A file that keeps changing replaces its own last copy, if the user has left that alone."""
        name, version = self._inbound.beside.get((parcel.to, seen), ("", ""))
        if not (name and (last := draft.folder.status(name)) and version_of(last) == version):
            stem, suffix = posixpath.splitext(name_of(parcel.to))
            names = (f"{stem}.guest-{number}{suffix}" for number in itertools.count(1))
            name = next(name for name in names if not draft.folder.status(name))
            self._say(
                f"{rules.shown(parcel.to)} changed on the host too: this kernel's is {rules.shown(name)}."
            )
        self._inbound.beside[parcel.to, seen] = name, version_of(draft.publish(name))
        self.diverted.pop(parcel.name, None)

    def report(self, paths: set[str]) -> None:
        """Say where those of these files went that aren't in their places."""
        for why in (BOTH_CHANGED, *((USERS_OWN, MAY_RUN, NO_PLACE) if self._adding else ())):
            names = {path for path in paths if self.diverted.get(path) == why}
            if names and why == BOTH_CHANGED:
                self._say(
                    f"Changed both here and on the host: {reports.some(names)}. "
                    f"The host's version stays, and this kernel's is in {self._layout.out}/."
                )
            elif names:
                sources = [self._layout.from_notebook(self._layout.source_of(path)) for path in names]
                self._say(f"Saved as {reports.some(sources)}. {why}")


def _equal(one: BinaryIO, other: BinaryIO) -> bool:
    while (piece := one.read(_PIECE)) == other.read(_PIECE):
        if not piece:
            return True
    return False
