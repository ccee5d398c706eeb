"""What counts as a changed variable."""

import threading
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from zeish_guest.inspection import variables

SETUP = """
import dataclasses, re
array, frame = np.zeros((300, 4)), pd.DataFrame({"a": [1, 2], "b": ["x", "y"]})
frame["c"] = 3
nested = {"list": [array[::2], frame]}
nested["self"] = nested
pattern, lock, limit = re.compile("a"), threading.Lock(), 1
@dataclasses.dataclass
class Point:
    x: int
    def far(self): return self.x > limit
point = Point(1)
def recurse(): return recurse() + limit
"""


def listed(namespace):
    return variables.answer(SimpleNamespace(user_ns=namespace, user_ns_hidden={}), {})[0]["variables"]


@pytest.mark.parametrize(
    ("cell", "changed"),
    [
        ("frame.values, frame.describe(), array.sum(), point.far(), repr(nested)", []),
        ("array[298, 3] = 1", ["array", "nested"]),
        ("array[299, 3] = 1", ["array"]),
        ("frame.loc[1, 'b'] = 'z'", ["frame", "nested"]),
        ("frame.index = [5, 6]", ["frame", "nested"]),
        ("point.x = 2", ["point"]),
        ("limit = 2", ["limit"]),
        ("def recurse(): return 1", ["recurse"]),
    ],
)
def test_a_change_in_place_shows_and_a_look_does_not(cell, changed):
    exec(SETUP, namespace := {"__name__": "__main__", "np": np, "pd": pd, "threading": threading})
    before = listed(namespace)
    exec(cell, namespace)
    assert sorted(name for name, now in listed(namespace).items() if now != before[name]) == changed


def test_awkward_values_are_listed_and_history_is_not():
    class Rude:
        def __getattribute__(self, name):
            raise RuntimeError(name)

    deep = []
    for _ in range(100_000):
        deep = [deep]
    found = listed(
        {"rude": Rude(), "deep": deep, "lazy": (n for n in [1]), "odd": "\ud800", "_3": 1, "_own": 10**5000}
    )
    assert {name: one["whole"] for name, one in found.items()} == {
        **dict.fromkeys(["rude", "deep", "lazy"], False),
        **dict.fromkeys(["odd", "_own"], True),
    }
