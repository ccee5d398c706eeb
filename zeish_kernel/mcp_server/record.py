"""What an MCP session keeps for its next start: the ids of snapshots, and no setting."""

from __future__ import annotations

import os
import sys
import time
from dataclasses import dataclass, field

from pydantic import ValidationError

from zeish_kernel.api.operations import adapter
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.files import publish
from zeish_kernel.base.home import Home
from zeish_kernel.errors import RequestRefused

_FORMAT = 1


@dataclass
class Step:
    what: str
    snapshot: str
    """From before it."""


@dataclass
class Line:
    """One sandbox's past."""

    steps: list[Step] = field(default_factory=list)
    latest: str = ""
    """The snapshot from after its last step."""


@dataclass
class Record:
    place: str = ""
    """The server, the notebook and the project that its snapshots belong to."""
    lines: dict[str, Line] = field(default_factory=dict)
    snapshots: dict[str, str] = field(default_factory=dict)
    clones: int = 0
    format: int = _FORMAT


class RecordFile:
    """One process at a time has it."""

    def __init__(self, home: Home, name: str) -> None:
        if not (
            name.replace("-", "").replace("_", "").replace(".", "").isalnum() and len(name.encode()) <= 60
        ):
            raise RequestRefused(
                f"{name!r} can't name a session", "use up to 60 letters, digits, `_`, `.` and `-`"
            )
        self.name, self._path = name, home.folder("mcp") / f"{name}.json"
        self._lock = os.open(self._path.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o600)
        deadline = time.monotonic() + patience(
            5
        )  # a client may start its server again before the last has ended
        while not _try_lock(self._lock):
            if time.monotonic() > deadline:
                raise RequestRefused(
                    f"Another `zeish mcp` has the session {name}", "end that, or name another"
                )
            time.sleep(0.1)

    def read(self, place: str) -> Record:
        try:
            record: Record = adapter(Record).validate_json(self._path.read_bytes())
        except FileNotFoundError:
            return Record(place)
        except ValidationError:
            raise RequestRefused(
                f"{self._path} is damaged",
                "remove it, and start from one of `zeish snapshots` with --snapshot",
            ) from None
        if record.format != _FORMAT:
            raise RequestRefused(f"A newer zeish-kernel wrote the session {self.name}", "upgrade this one")
        return record

    def write(self, record: Record) -> None:
        publish(self._path, adapter(Record).dump_json(record))

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)


def _try_lock(fd: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
        else:
            os.lockf(fd, os.F_TLOCK, 0)
    except OSError:
        return False
    return True
