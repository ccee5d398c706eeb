"""Mounts the data folders that each wake names, and no others."""

from __future__ import annotations

from typing import Any

from zeish_guest.data_folders.filesystem import Filesystem
from zeish_guest.data_folders.questions import questions
from zeish_guest.sandboxd.calls import Call, on_wake, service

_mounted: dict[str, Filesystem] = {}
_failed: dict[str, str] = {}


@on_wake
def _woke(args: dict[str, Any]) -> None:
    wanted = set(args.get("data_folders", ()))
    questions.expect_host(bool(wanted))
    _failed.clear()
    for folder in _mounted.keys() - wanted:
        _mounted.pop(folder).unmount()
    for folder in wanted - _mounted.keys():
        try:
            _mounted[folder] = Filesystem(folder)
        except OSError as error:
            _failed[folder] = error.strerror or str(error)


@service("data.serve")
def serve(call: Call) -> None:
    """Names the folders that `failed`. Then it sends questions, and takes the answers by their `id`."""
    call.send({"failed": _failed})
    questions.serve(call)
