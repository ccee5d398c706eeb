"""A probe's answer, kept for as long as nothing that bears on it changes."""

from __future__ import annotations

import contextlib
import json
import os
import time
import zlib
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from zeish_kernel.base.home import Home
from zeish_kernel.base.programs import which
from zeish_kernel.base.stamps import boot_id
from zeish_kernel.store.records import Vmm
from zeish_kernel.vmm.provider import Verdict

# A failed download or a slow boot may be the moment's fault and not the host's.
# Each further no holds for longer, since a start that goes on to another driver waits for the attempt.
RETRY_SECONDS = 600
_LONGEST_WAIT = 24 * 3600
_KEEP_SECONDS = 30 * 24 * 3600


class KeptVerdict:
    def __init__(self, home: Home, program: str, downloads: Callable[[Home], list[Path]]) -> None:
        self._home = home
        self._program = program
        self._downloads = downloads

    def recall(self) -> Verdict | None:
        key = self._key()
        try:
            note = json.loads(self._file(key).read_bytes())
            if note["key"] != key or not (note["vmm"] or 0 <= time.time() - note["time"] < note["wait"]):
                return None
            return Verdict(Vmm(**note["vmm"]) if note["vmm"] else None, note["reason"], note["cure"])
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def remember(self, verdict: Verdict) -> None:
        key = self._key()
        note = self._file(key)
        draft = note.with_suffix(".draft")
        wait = RETRY_SECONDS
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if not (last := json.loads(note.read_bytes()))["vmm"]:
                wait = min(4 * last["wait"], _LONGEST_WAIT)
        try:
            for old in note.parent.glob("*.json"):
                if time.time() - old.stat().st_mtime > _KEEP_SECONDS:
                    old.unlink()
            draft.write_text(json.dumps({"key": key, "time": time.time(), "wait": wait, **asdict(verdict)}))
            draft.replace(note)
        except OSError:
            # On a full disk the answer still stands. The next start finds it again.
            draft.unlink(missing_ok=True)

    def _key(self) -> str:
        """The boot's id stands for the CPU, the kernel and its modules."""
        files = [__file__, which(self._program) or "", *map(str, self._downloads(self._home))]
        patience = os.environ.get("ZEISH_PATIENCE")
        return repr((self._program, boot_id(), os.getuid(), patience, sorted(map(_stamp, files))))

    def _file(self, key: str) -> Path:
        # One file a key, since several hosts may share a home.
        return self._home.path / "probe" / f"{zlib.crc32(os.fsencode(key)):08x}.json"


def _stamp(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{path} {status.st_ino} {status.st_size} {status.st_mtime_ns}"
