"""Each test that takes `release` runs once for each release. All but the last need `--full`."""

import pytest
from released.history import CHECKOUT, RELEASES, Code, unpack


@pytest.fixture(
    scope="module",
    params=[*(pytest.param(one, marks=pytest.mark.full) for one in RELEASES[:-1]), RELEASES[-1]],
)
def release(request, tmp_path_factory):
    return unpack(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="session")
def today(tmp_path_factory):
    return Code("today", CHECKOUT, tmp_path_factory.mktemp("traces"))
