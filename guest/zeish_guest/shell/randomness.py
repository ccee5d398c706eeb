"""Gives each copy of a machine random numbers of its own.

A generator that the user didn't seed always gets a new seed. One that was seeded stays as it is, unless the copy has a
*stream*: its number in a fork of N. Each new seed follows from the old state, so generators that were in step stay so.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import hashlib
import itertools
import os
import pickle
import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from zeish_guest.import_hooks import after_import

NewSeed = Callable[[object, bool], "int | None"]
"""Takes a generator's state and whether the user seeded it. With None it stays."""

_CHILDREN_OF_A_STREAM = 200_000
_FIXED_BY_THE_SEED = {"PCG64": "inc", "PCG64DXSM": "inc", "Philox": "key"}
"""A part that no draw changes, and so shows a state from elsewhere, such as `jumped` gives."""
_FEW = 64
"""The collector compares every reference with each object whose holders it is asked for."""
_seeded: weakref.WeakSet[random.Random] = weakref.WeakSet()
_unseeded: weakref.WeakSet[random.Random] = weakref.WeakSet([random._inst])
_numpy_kinds: set[type] = set()
_numpy_holders: list[type] = []
"""The first kind holds entropy, and each other holds the one before."""
_frozen: list[Any] = []
"""NumPy's unseeded generators in preloaded modules, which the collector no longer lists."""
_listed: list[Any] | None = None
_has_drawn = False
"""Whether there may be any other unseeded one of NumPy's. If not, most copies need no search."""
_saved: deque[int] = deque(maxlen=1000)
"""The hashes of states that were taken from unseeded generators. To set one again isn't to choose a seed."""
_libraries: dict[str, Callable[[NewSeed], None]] = {}


class _Drawn(int):
    """Entropy that NumPy drew itself. It keeps no other record of that."""

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


def watch_seeding() -> None:
    """Before anything is seeded: none of these libraries records that."""
    kind: Any = random.Random
    seed, getstate, setstate = kind.seed, kind.getstate, kind.setstate

    def note(generator: random.Random, *, is_seeded: bool) -> None:
        with contextlib.suppress(TypeError):  # a subclass may have no hash
            (_unseeded if is_seeded else _seeded).discard(generator)
            (_seeded if is_seeded else _unseeded).add(generator)

    @functools.wraps(seed)
    def seed_and_note(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed(self, a, version)
        note(self, is_seeded=a is not None)

    @functools.wraps(getstate)
    def getstate_and_note(self: random.Random) -> Any:
        state = getstate(self)
        if self in _unseeded:
            _saved.append(hash(state[1]))
        return state

    @functools.wraps(setstate)
    def setstate_and_note(self: random.Random, state: Any) -> None:
        setstate(self, state)
        note(self, is_seeded=hash(tuple(state[1])) not in _saved)

    kind.seed, kind.getstate, kind.setstate = seed_and_note, getstate_and_note, setstate_and_note
    vars(random).update({name: getattr(random._inst, name) for name in ("seed", "getstate", "setstate")})
    after_import("numpy.random.bit_generator", _watch_entropy)
    after_import("numpy.random", _watch_numpy)
    after_import("torch", _watch_torch)
    after_import("polars", _watch_polars)
    after_import("_sqlite3", _watch_sqlite)


def _watch_entropy(module: Any) -> None:
    draw = module.randbits

    def randbits(bits: int) -> int:
        global _has_drawn, _listed
        _has_drawn, _listed = True, None  # a thread may make one between the search and the snapshot
        return _Drawn(draw(bits))

    module.randbits = randbits


def _watch_numpy(numpy: Any) -> None:
    """Its global generator's seed sequence is made to say what these three calls have done."""
    set_seed, get, put = numpy.seed, numpy.get_state, numpy.set_state

    def bits() -> Any:
        return numpy.mtrand._rand._bit_generator

    def seed(seed: Any = None) -> None:
        set_seed(seed)
        if seed is None:
            bits().__init__()

    def get_state(legacy: bool = True) -> Any:
        if _is_drawn(bits()):
            _saved.append(hash(_flat(bits().state)))
        return get(legacy)

    def mark(*, is_seeded: bool) -> None:
        state = bits().state
        bits().__init__(0 if is_seeded else None)
        bits().state = state

    def set_state(state: Any) -> None:
        put(state)
        mark(is_seeded=hash(_flat(bits().state)) not in _saved)

    mark(is_seeded=bits()._seed_seq is None)  # a worker may have imported it before we watched
    for ours, theirs in ((seed, set_seed), (get_state, get), (set_state, put)):
        # So that pickle finds it.
        ours.__module__, ours.__qualname__, ours.__doc__ = "numpy.random", ours.__name__, theirs.__doc__
        setattr(numpy, ours.__name__, ours)
    names = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64", "SeedSequence", "RandomState")
    _numpy_kinds.update(getattr(numpy, name) for name in names if hasattr(numpy, name))
    _numpy_holders[:] = numpy.SeedSequence, numpy.PCG64.__base__, numpy.RandomState


def _watch_torch(torch: Any) -> None:
    drawn = [torch.initial_seed()]

    def reseed(new_seed: NewSeed) -> None:
        is_seeded = torch.initial_seed() != drawn[0]
        if (seed := new_seed(torch.get_rng_state().tolist(), is_seeded)) is not None:
            torch.default_generator.manual_seed(seed >> 65)
            drawn[0] = drawn[0] if is_seeded else torch.initial_seed()
        # The collector doesn't list these. Each starts from a fixed seed.
        for value in {id(each): each for each in vars(sys.modules["__main__"]).values()}.values():
            is_own = type(value) is torch.Generator and value is not torch.default_generator
            if is_own and (seed := new_seed(value.get_state().tolist(), True)) is not None:
                value.manual_seed(seed >> 65)

    _libraries["torch"] = reseed


def _watch_polars(polars: Any) -> None:
    set_seed, chosen = polars.set_random_seed, [None]

    @functools.wraps(set_seed)
    def set_and_note(seed: Any) -> None:
        set_seed(seed)
        chosen[0] = seed

    def reseed(new_seed: NewSeed) -> None:
        if (seed := new_seed(chosen[0], chosen[0] is not None)) is not None:
            set_seed(seed >> 64)

    polars.set_random_seed, _libraries["polars"] = set_and_note, reseed


def _watch_sqlite(module: Any) -> None:
    """Its `random()` takes no seed. Asked for no bytes, it draws one anew."""
    with contextlib.suppress(OSError, AttributeError):  # a Python that has it built in may not export that
        draw = ctypes.CDLL(getattr(module, "__file__", None)).sqlite3_randomness
        _libraries["sqlite"] = lambda new_seed: draw(0, None)


def _numpys() -> list[Any]:
    """This writes to every object's count of references, so a copy would no longer share their pages."""
    everything = gc.get_objects() if _numpy_kinds else []
    return list(itertools.compress(everything, map(_numpy_kinds.__contains__, map(type, everything))))


def _numpys_from_drawn() -> list[Any]:
    """At least those that rest on drawn entropy. Asking who holds an object only reads the others."""
    found: list[Any] = []
    held: list[Any] = [_Drawn]
    for kind in (_Drawn, *_numpy_holders):
        if len(held) > _FEW:
            return _numpys()
        held = [each for each in (*gc.get_referrers(*held), *_frozen) if issubclass(type(each), kind)]
        found += held
    return [each for each in found if type(each) in _numpy_kinds]


def _is_drawn(generator: Any) -> bool:
    bits = getattr(generator, "_bit_generator", generator)
    sequence = getattr(bits, "_seed_seq", bits)
    if not isinstance(getattr(sequence, "entropy", None), _Drawn):
        return False
    if not (part := _FIXED_BY_THE_SEED.get(type(bits).__name__)) or type(bits) not in _numpy_kinds:
        return True
    return bool(_flat(bits.state["state"][part]) == _flat(type(bits)(sequence).state["state"][part]))


def before_freeze() -> None:
    global _has_drawn
    _frozen.extend(filter(_is_drawn, _numpys()))
    _has_drawn = False


@contextlib.contextmanager
def listed_for_clones() -> Iterator[None]:
    """One search serves them all."""
    global _listed
    _listed = _numpys()
    try:
        yield
    finally:
        _listed = None


def reseed(stream: int | None = None) -> None:
    fresh = os.urandom(32)

    def new_seed(state: object, is_seeded: bool) -> int | None:
        if is_seeded and stream is None:
            return None
        text = pickle.dumps((state, stream if is_seeded else fresh), 4)
        return int.from_bytes(hashlib.sha256(text).digest()[:16], "big")

    for is_seeded, generators in ((True, list(_seeded)), (False, list(_unseeded))):
        for generator in generators:
            if (seed := new_seed(super(random.Random, generator).getstate(), is_seeded)) is not None:
                super(random.Random, generator).seed(seed)
                generator.gauss_next = None  # type: ignore[attr-defined]
    if (found := _listed) is None:
        found = _numpys() if stream is not None else _numpys_from_drawn() if _has_drawn else []
    _reseed_numpy({id(each): each for each in (*_frozen, *found)}.values(), new_seed, stream)
    for library in _libraries.values():
        library(new_seed)


def _reseed_numpy(found: Iterable[Any], new_seed: NewSeed, stream: int | None) -> None:
    # All are judged first: beside a sequence that has its new entropy, a generator would look seeded.
    for each, is_seeded in [(each, not _is_drawn(each)) for each in found]:
        if hasattr(each, "n_children_spawned"):  # a seed for generators to come
            if not is_seeded and (seed := new_seed(int(each.entropy), False)) is not None:
                each.__init__(**{**each.state, "entropy": _Drawn(seed)})
            elif stream is not None:
                spawned = (each.n_children_spawned + (stream + 1) * _CHILDREN_OF_A_STREAM) % 2**31
                each.__init__(**{**each.state, "n_children_spawned": spawned})
        elif hasattr(each, "_bit_generator"):
            # A RandomState holds back the second of each pair of normal numbers.
            if new_seed(None, is_seeded) is not None and (state := each.get_state(legacy=False))["has_gauss"]:
                each.set_state({**state, "has_gauss": 0})
        elif (seed := new_seed(_flat(each.state), is_seeded)) is not None:
            each.__init__(seed if is_seeded else _Drawn(seed))


def _flat(state: Any) -> Any:
    """As plain values, whose pickle is the same in every Python."""
    if isinstance(state, dict):
        return repr([(name, _flat(part)) for name, part in state.items()])
    return state.tolist() if hasattr(state, "tolist") else state


def reseed_openssl() -> None:
    """Two copies must never share a TLS nonce, whatever becomes of the user's generators."""
    if ssl := sys.modules.get("ssl"):
        ssl.RAND_add(os.urandom(32), 32.0)
