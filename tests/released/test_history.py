"""The other tests here can't pass without an earlier release's code."""

import pytest
from released.history import Code, unpack


@pytest.mark.parametrize(
    ("ci", "outcome"), [("true", pytest.fail), ("", pytest.skip)], ids=["ci", "elsewhere"]
)
def test_a_missing_release_fails_in_ci_and_skips_elsewhere(ci, outcome, monkeypatch, tmp_path):
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="history") as caught:
        unpack("0" * 40, tmp_path)
    assert caught.type is outcome.Exception


def test_a_process_that_falls_back_on_the_installed_code_is_noticed(tmp_path):
    empty = Code("empty", tmp_path, tmp_path)
    with pytest.raises(AssertionError):
        empty.python("-c", "import zeish_kernel", cwd=tmp_path, env={})
    (trace,) = tmp_path.iterdir()
    assert trace.read_text().endswith("zeish_kernel/__init__.py\n")
