"""Pickles that pass between Pythons. Here the test is both the writer and the reader."""

import pickle

import pytest

from zeish_guest.shell import values


def test_code_is_read_only_by_the_version_that_wrote_it(monkeypatch):
    class Local:
        def twice(self, n):
            return 2 * n

    repeated = ["shared"]
    items = [repeated, lambda n: n + 1, Local(), repeated]
    first, function, instance, last = values.loads(values.dumps(items))
    assert (function(1), instance.twice(4)) == (2, 8) and first is last

    monkeypatch.setattr(values, "PYTHON", "3.0")
    for item in items[1:3]:
        pickled = values.dumps({"deep": [item]})
        assert values.holds_code(pickled)
        with pytest.raises(pickle.UnpicklingError, match=r"Python 3\.0 defined can't run in Python 3\.\d+"):
            pickle.loads(pickled)  # as a guest from before 0.1.0 reads it
    plain = [repeated, None, len, {"a": 1.5}]
    assert not values.holds_code(values.dumps(plain)) and values.loads(values.dumps(plain)) == plain
