"""Gives a copy of a machine its own random numbers, except where the user chose a seed."""

from __future__ import annotations

import functools
import os
import random
import sys
from typing import Any

_seed = random.seed
_seeded = False


def watch_seeding() -> None:
    """`random` doesn't record that it was seeded, so its two ways in are wrapped."""
    set_state = random.setstate

    @functools.wraps(_seed)
    def seed(a: Any = None, version: int = 2) -> None:
        global _seeded
        _seed(a, version)
        _seeded = a is not None

    @functools.wraps(set_state)
    def setstate(state: Any) -> None:
        global _seeded
        set_state(state)
        _seeded = True

    for wrapper in (seed, setstate):
        wrapper.__qualname__ = wrapper.__name__  # so that pickle finds it
    random.seed, random.setstate = seed, setstate


def reseed() -> None:
    if not _seeded:
        _seed()
    if numpy := sys.modules.get("numpy.random"):
        generator = numpy.mtrand._rand._bit_generator
        # `numpy.random.seed` clears the seed sequence, and `set_state` leaves it.
        if generator._seed_seq is not None and isinstance(generator, numpy.MT19937):
            numpy.set_state(("MT19937", memoryview(os.urandom(4 * 624)).cast("I").tolist(), 624))
    if names := getattr(sys.modules.get("tempfile"), "_name_sequence", None):
        names.rng.seed()


def reseed_preloaded() -> None:
    """PyTorch doesn't record whether it was seeded, so this is only for a Python that has run no cell."""
    if seed := getattr(sys.modules.get("torch"), "seed", None):
        seed()


def reseed_openssl() -> None:
    """Two copies must never share a TLS nonce, whatever becomes of the user's generators."""
    if ssl := sys.modules.get("ssl"):
        ssl.RAND_add(os.urandom(32), 32.0)
