"""Watchers of folders. Each belongs to the machine and not to a channel, so it goes on after a pause."""

from __future__ import annotations

import contextlib
import os
import select
import threading
import time
from typing import Any

from zeish_guest import linux
from zeish_guest.sandboxd import processes
from zeish_guest.sandboxd.calls import Call, Refused, service
from zeish_guest.services.files import DRAFT, describe

_MAX_WATCHERS = 64
_ABANDONED_SECONDS = 300
_MAX_EVENTS = 16_384
_TYPES = {
    linux.CREATE: "create",
    linux.MOVED_TO: "create",
    linux.MODIFY: "write",
    linux.ATTRIB: "chmod",
    linux.DELETE: "remove",
    linux.MOVED_FROM: "rename",
}


class Watcher:
    def __init__(self, root: str, recursive: bool, include_entry: bool) -> None:
        self._root, self._recursive, self._include_entry = root, recursive, include_entry
        self._inotify = linux.Inotify(sum(_TYPES))
        self._events: list[dict[str, Any]] = []
        self._overflowed = self._stopped = False
        self.asked = time.time()
        self._draft = ""
        """The draft of `files.write` whose move the next event completes."""
        self._changed = threading.Condition()
        try:
            self._watch("", report=False)
        except OSError:
            self._inotify.close()
            raise
        self._bell = os.eventfd(0, os.EFD_CLOEXEC)
        threading.Thread(target=self._follow, daemon=True).start()

    def _watch(self, folder: str, *, report: bool) -> None:
        """With `report` the folder is new, and what it holds already came before it was watched."""
        self._inotify.watch(os.path.join(self._root, folder), folder)
        for entry in os.scandir(os.path.join(self._root, folder)) if self._recursive else ():
            name = os.path.join(folder, entry.name)
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # it went while we looked
                if report and not DRAFT.fullmatch(entry.name):
                    self._add(name, "create", *["write"] * (entry.is_file() and entry.stat().st_size > 0))
                if entry.is_dir(follow_symlinks=False):
                    self._watch(name, report=report)

    def _add(self, name: str, *types: str) -> None:
        entry = None
        if self._include_entry:
            with contextlib.suppress(OSError):
                entry = describe(os.path.join(self._root, name))
        self._overflowed |= len(self._events) >= _MAX_EVENTS
        if not self._overflowed:
            self._events += ({"name": name, "type": kind, "entry": entry} for kind in types)

    def _collect(self) -> None:
        """A draft's move into place counts as the write that it stands for."""
        for folder, leaf, mask in self._inotify.events():
            name, kind = os.path.join(folder, leaf), mask & ~linux.IS_FOLDER
            if mask & linux.OVERFLOW:
                self._overflowed = True
            elif DRAFT.fullmatch(leaf):
                self._draft = leaf if kind == linux.MOVED_FROM else self._draft
            elif kind == linux.MOVED_TO and (draft := DRAFT.fullmatch(self._draft)):
                self._draft = ""
                self._add(name, *(["write"] if draft["replacing"] else ["create", "chmod", "write"]))
            elif leaf and kind in _TYPES:
                self._add(name, _TYPES[kind])
                if self._recursive and mask & linux.IS_FOLDER and _TYPES[kind] == "create":
                    with contextlib.suppress(OSError):
                        self._watch(name, report=kind == linux.CREATE)
        self._changed.notify_all()

    def _follow(self) -> None:
        poller = select.poll()
        for fd in (self._inotify.fileno(), self._bell):
            poller.register(fd, select.POLLIN)
        while poller.poll():
            with self._changed:
                if self._stopped:
                    break
                self._collect()
        self._inotify.close()
        os.close(self._bell)

    def take(self, call: Call, seconds: float) -> list[dict[str, Any]]:
        """The events since the last call. With none, it waits for one."""
        self.asked = time.time()
        with self._changed:
            if not self._stopped:
                self._collect()
            self._changed.wait_for(lambda: self._events or self._overflowed or self._stopped, seconds)
            if call.ended:  # they are for whoever asks next
                return []
            if self._overflowed:
                self._events, self._overflowed = [], False
                raise Refused(f"Over {_MAX_EVENTS} events waited, and are lost: take them more often.")
            events, self._events = self._events, []
            return events

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
            os.eventfd_write(self._bell, 1)


_watchers: dict[str, Watcher] = {}


def _make_room() -> None:
    """A client that lost its connection to a pause never stops its watcher."""
    name = min(_watchers, key=lambda name: _watchers[name].asked)
    if time.time() - _watchers[name].asked < _ABANDONED_SECONDS:
        raise Refused(f"A sandbox has at most {_MAX_WATCHERS} watchers: stop one first.", "ValueError")
    _watchers.pop(name).stop()


@service("watchers.create")
def create(call: Call) -> dict[str, Any]:
    path = processes.locate(call.args["path"], call.args.get("user"))
    os.stat(path)
    if not os.path.isdir(path):
        raise Refused(f"{path} is no folder: watch the folder that holds it.", "ValueError")
    if len(_watchers) >= _MAX_WATCHERS:
        _make_room()
    name = os.urandom(8).hex()
    _watchers[name] = Watcher(path, call.args["recursive"], call.args["include_entry"])
    return {"watcher_id": name}


@service("watchers.events")
def events(call: Call) -> dict[str, Any]:
    if not (watcher := _watchers.get(call.args["watcher_id"])):
        raise Refused("That watcher has been stopped, or never was: watch the folder again.", "NotFound")
    return {"items": watcher.take(call, call.args["wait"])}


@service("watchers.remove")
def remove(call: Call) -> dict[str, Any]:
    if watcher := _watchers.pop(call.args["watcher_id"], None):
        watcher.stop()
    return {"done": bool(watcher)}
