"""Lets a process return the memory that it has freed. Only glibc has these calls, and needs them."""

import contextlib
import ctypes
import gc
import sys

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8


def _call(name: str, *args: int) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):
            getattr(ctypes.CDLL(None), name)(*args)


def use_one_arena() -> None:
    """Call before any thread starts. `trim` can't shrink the arenas that threads would get."""
    _call("mallopt", _M_ARENA_MAX, 1)


def return_large_blocks() -> None:
    """Or glibc keeps freed blocks of up to 32 MiB, once it has seen one of that size."""
    _call("mallopt", _M_MMAP_THRESHOLD, 2 << 20)


def trim() -> None:
    gc.collect()
    _call("malloc_trim", 0)
