"""The inner run's record must never turn a failure into a pass."""

import os
import subprocess

from nested import PYTHONPATH, suite

INNER = """
import os, pytest

@pytest.fixture
def bad_start(): raise OSError("no VMM")

@pytest.fixture
def bad_end():
    yield
    raise OSError("a VMM stayed")

def test_passes(): assert 1 + 1 == 2
def test_fails(): print("a clue"); assert 1 + 1 == 3
def test_skips(): pytest.skip("not here")
def test_bad_start(bad_start): pass
def test_bad_end(bad_end): pass
def test_crashes(): os._exit(0)
"""


def test_every_way_to_end_is_told_apart(tmp_path):
    (tmp_path / "test_inner.py").write_text(INNER)
    environment = {**os.environ, **suite.ENVIRONMENT, "PYTHONPATH": PYTHONPATH}
    subprocess.run([*suite.PYTEST, "-p", "nested.record", "--record=record"], cwd=tmp_path, env=environment)

    read = suite.read((tmp_path / "record").read_bytes().splitlines())
    results = {id.partition("::test_")[2]: result for id, result in read.items()}

    assert {name: result.outcome for name, result in results.items()} == {
        "passes": "passed",
        "fails": "failed",
        "skips": "skipped",
        "bad_start": "failed",
        "bad_end": "failed",
    }
    assert "a clue" in results["fails"].detail
    assert "a VMM stayed" in results["bad_end"].detail
