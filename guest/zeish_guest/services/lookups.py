"""The paths that the user's processes have named, and whether they have used the network.

inotify tells of neither a `stat` nor a file that wasn't found, and a cell's result may rest on both. So Linux's own
probes note each path in a ring, which costs little and needs no reader until the host asks.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
from typing import Any

from zeish_guest import linux, local
from zeish_guest.sandboxd import cgroups
from zeish_guest.sandboxd.calls import Call, service
from zeish_guest.services import network

_TRACING = "/sys/kernel/tracing"
_RING_KIB = 4096
_NAME = (
    "name=+0(+0($arg{})):string"  # a `struct filename` begins with its text, and `open_flags` with the flags
)
_PROBES = {
    "open": f"do_filp_open flags=+0($arg3):u32 {_NAME.format(2)}",
    "look": f"filename_lookup {_NAME.format(2)}",
    "look_unlink": f"do_unlinkat {_NAME.format(2)}",
    "look_rmdir": f"do_rmdir {_NAME.format(2)}",
    "look_mkdir": f"do_mkdirat {_NAME.format(2)}",
    "open_symlink": f"do_symlinkat {_NAME.format(1)}",
    "open_rename": f"do_renameat2 {_NAME.format(2)}",
    "write_rename": f"do_renameat2 {_NAME.format(4)}",
}
"""An event's name begins with what it does to the path. `write` replaces whatever was there."""
_NO_PROJECT = ("/dev", "/etc", "/lib", "/opt", "/proc", "/run", "/sys", "/usr")
_FILTER = " && ".join(['comm != "sandboxd"', *(f'!(name ~ "{folder}/*")' for folder in _NO_PROJECT)])
_LINE = re.compile(r'(open|look|write)\w*: \(\S+\)(?: flags=(\d+))? name="(.*)"')
_MOST = 50_000

_is_reliable = False
_last: tuple[int, int, int] | None = None
"""The counts of lost events and of uses of the network, at the last call."""
_folders: set[str] = set()


def _set(name: str, text: str) -> None:
    with open(os.open(f"{_TRACING}/{name}", os.O_WRONLY), "wb", buffering=0) as file:
        file.write(text.encode())


def _lines() -> list[str]:
    pieces: list[bytes] = []
    with open(os.open(f"{_TRACING}/trace_pipe", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        while len(pieces) < _RING_KIB and (piece := pipe.read(1 << 16)):
            pieces.append(piece)
    return os.fsdecode(b"".join(pieces)).split("\n")[:-1]


def begin() -> None:
    """After a boot. A compiler may have copied a probed function into its callers, so each probe is tried."""
    global _is_reliable
    with contextlib.suppress(OSError):
        linux.call("mount", "tracefs", _TRACING, "tracefs", 0, None)
        _set("buffer_size_kb", str(_RING_KIB))
        _set("options/context-info", "0")
        _set("kprobe_events", "".join(f"p:zeish/{event} {probe}\n" for event, probe in _PROBES.items()))
        _set("events/zeish/filter", _FILTER)
        _set("events/zeish/enable", "1")
        linux.set_name("trial")
        try:
            os.mkdir(one := "/tmp/zeish-trial")
            os.rename(one, other := f"{one}-")
            os.stat(other), os.listdir(other)
            os.rmdir(other)
            os.symlink(one, one)
            os.unlink(one)
        finally:
            linux.set_name("sandboxd")
        _set("tracing_on", "0")
        _is_reliable = {line.partition(":")[0] for line in _lines() if one in line} == _PROBES.keys()


def _lost() -> int:
    count = 0
    for stats in glob.glob(f"{_TRACING}/per_cpu/*/stats"):
        with open(stats) as file:
            count += sum(map(int, re.findall(r"(?:overrun|dropped events): (\d+)", file.read())))
    return count


def _paths() -> list[tuple[str, str]] | None:
    found: dict[tuple[str, str], None] = {}
    for line in _lines():
        if line.endswith(" name=(fault)"):  # Linux had refused the path already, as it does an empty one
            continue
        if not (match := _LINE.fullmatch(line)):  # as for a name with a line break
            return None
        how, flags, path = match.groups()
        how = "write" if flags and int(flags) & (os.O_TRUNC | os.O_EXCL) else how
        found["import" if path.endswith(local.IMPORT_MARK) else how, path] = None
    return list(found) if len(found) <= _MOST else None


def _working_folders() -> set[str]:
    found = set()
    for group in glob.glob(f"{cgroups.everything.path}/*/"):
        with contextlib.suppress(OSError):
            for pid in cgroups.Cgroup(group).members():
                with contextlib.suppress(OSError):
                    found.add(os.readlink(f"/proc/{pid}/cwd"))
    return found


@service("lookups")
def lookups(call: Call) -> dict[str, Any]:
    """Since the last call. `paths` are in order, each after what was done to it, and None if some may be missing."""
    global _last, _folders
    paths, lost = None, 0
    if _is_reliable:
        paths, lost = _paths(), _lost()
        _set("tracing_on", "1")
    before, _last = _last, (lost, *network.uses())
    folders, _folders = _folders, _working_folders()
    return {
        "paths": paths if before and before[0] == lost else None,
        "folders": sorted(folders | _folders),
        "network": not before or before[1] < _last[1] or before[2] < _last[2],
    }
