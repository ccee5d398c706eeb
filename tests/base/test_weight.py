import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from zeish_kernel.base import weight

TEXTS = st.text('ab,[{"\\:é', max_size=12)
VALUES = st.recursive(st.integers() | TEXTS, lambda one: st.lists(one) | st.dictionaries(TEXTS, one))


def counted(value):
    """An empty list or object counts twice, since nothing looks inside."""
    inside = value.values() if isinstance(value, dict) else value
    return 1 + (sum(map(counted, inside)) or 1) if isinstance(value, dict | list) else 1


@given(VALUES, st.integers(1, 9))
def test_values_are_counted_wherever_the_pieces_end_and_whatever_the_texts_hold(value, piece):
    text = json.dumps(value, ensure_ascii=False).encode()
    assert weight.values(text, 1e9) == counted(value)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weight, "_PIECE", piece)
        assert counted(value) <= weight.values(text, 1e9) <= 3 * counted(value)


@pytest.mark.parametrize("text", [b"[]," * 10**6, b'"' * 10**7, b"[" * 10**7])
def test_the_count_stops_soon_after_its_limit(text):
    assert 1000 < weight.values(text, 1000) < 100_000


def test_a_table_as_text_is_light_and_an_emoji_widens_it():
    table = "1,2,3\n" * 10_000
    assert weight.weight(json.dumps(table).encode(), 1e9) < 2 * len(table)
    for escaped in (True, False):
        assert weight.weight(json.dumps(table + "😀", ensure_ascii=escaped).encode(), 1e9) > 4 * len(table)
