"""Holds a notebook's outputs to `workspace_quota`."""

from __future__ import annotations

from collections.abc import Iterator

from zeish_kernel.workspace.host_files import HostFiles
from zeish_kernel.workspace.layout import join, parent
from zeish_kernel.workspace.tree import MOST_ENTRIES

_BLOCK = 4096
"""The least that a file or a folder is charged, so that empty ones spend the quota too."""


class Allowance:
    """What is left of the quota. It covers the output folder, and what was written in place."""

    def __init__(self, host_files: HostFiles) -> None:
        self._host_files = host_files
        entries = [
            host_files.own.files.get(source) for source in host_files.ledger.rows(host_files.layout.out)
        ]
        in_place = [
            entry for entry in entries if entry and host_files.ledger.find(entry.source, entry.version)
        ]
        self._charged = {
            entry.source: max(entry.size, _BLOCK) for entry in (*host_files.out.files.values(), *in_place)
        }
        self._charged |= {join(host_files.layout.out, folder): _BLOCK for folder in host_files.out.folders}
        for entry in in_place:
            self._charged |= dict.fromkeys(self._new_folders(entry.source), _BLOCK)
        self._left = host_files.quota - sum(self._charged.values())

    def _new_folders(self, path: str) -> Iterator[str]:
        while (path := parent(path)) and path not in self._charged:
            yield path

    def take(self, path: str, size: int) -> bool:
        charges = {path: max(size, _BLOCK)} | dict.fromkeys(self._new_folders(path), _BLOCK)
        cost = sum(charges.values()) - self._charged.get(path, 0)
        if cost > max(self._left, 0) or (
            path not in self._charged and len(self._charged) >= MOST_ENTRIES // 2
        ):
            return False
        self._left -= cost
        self._charged |= charges
        return True
