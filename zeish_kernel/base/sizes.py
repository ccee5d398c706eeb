"""Sizes as people type and read them."""

import contextlib
import re
from pathlib import Path

CGROUPS, OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?)\s*([kmgt])i?b?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Bytes. Every unit is a power of 1024, as it is for memory; a bare number is too easily misread."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError("give a size with its unit, such as 2G or 512 MiB")
    return int(float(match[1]) * 1024 ** ("kmgt".index(match[2].lower()) + 1))


def format_size(size: float) -> str:
    unit, *larger = "B", "KiB", "MiB", "GiB", "TiB"
    while size >= 1000 and larger:
        size, unit = size / 1024, larger.pop(0)
    return f"{size:.{1 if size < 10 else 0}f}".removesuffix(".0") + f" {unit}"


def _meminfo(field: str) -> int:
    with open("/proc/meminfo") as meminfo:
        return next(int(line.split()[1]) for line in meminfo if line.startswith(f"{field}:")) << 10


def host_memory() -> int:
    """In bytes, held to a container's limit."""
    try:
        return min(_meminfo("MemTotal"), int((CGROUPS / "memory.max").read_text()))
    except (OSError, ValueError):
        return _meminfo("MemTotal")


def available_memory() -> int:
    """The bytes that this process may still take before the OOM killer runs: the host's, or a cgroup's."""
    free = _meminfo("MemAvailable")
    own = Path(OWN_CGROUP.read_text().rpartition("0::/")[2].strip())
    for group in (CGROUPS / each for each in (own, *own.parents)):
        with contextlib.suppress(OSError, ValueError):  # it has no limit
            limit, used = (int((group / name).read_text()) for name in ("memory.max", "memory.current"))
            cache = re.findall(
                r"^(?:in)?active_file (\d+)", (group / "memory.stat").read_text(), re.MULTILINE
            )
            free = min(free, max(0, limit - used + sum(map(int, cache))))
    return free


def private_memory(pid: int) -> int:
    """What a process holds that it shares with no other. Raises OSError once it has gone."""
    lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon:", "VmSwap:"))) << 10
