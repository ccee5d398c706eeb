import os
import random

import pytest

from zeish_kernel.base import guest_names


@pytest.mark.parametrize("seed", range(20))
def test_any_name_is_valid_unicode_and_comes_back(seed):
    pieces = [b"a", b"\xff", b"\xe9", b"\xf4\x8f", "é".encode(), "\U0010fee9".encode(), b"\xed\xb3\xa9"]
    name = b"".join(random.Random(seed).choices(pieces, k=8))
    shown = guest_names.from_guest(os.fsdecode(name)).encode().decode()
    assert os.fsencode(guest_names.to_guest(shown)) == name
