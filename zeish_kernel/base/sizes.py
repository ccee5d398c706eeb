"""Sizes as people type and read them."""

import re

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*([kmgt])i?b?", re.IGNORECASE)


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


def host_memory(field: str = "MemTotal") -> int:
    """A figure of /proc/meminfo, in bytes, held to this process's cgroup limit."""
    with open("/proc/meminfo") as meminfo:
        size = next(int(line.split()[1]) for line in meminfo if line.startswith(f"{field}:")) << 10
    try:
        with open("/sys/fs/cgroup/memory.max") as limit:
            return min(size, int(limit.read()))
    except (OSError, ValueError):
        return size
