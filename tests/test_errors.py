"""An error's cause and cure are fields, so that no front has to take a sentence apart."""

import pickle

import pytest

from zeish_kernel.errors import GuestError, SnapshotMismatch, ZeishError


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (ZeishError("It broke."), "It broke."),
        (ZeishError("It broke", "mend it"), "It broke: mend it."),
        (ZeishError("It broke", "did you mean `b`?"), "It broke: did you mean `b`?"),
        (GuestError("It broke", "OSError", cure="mend it"), "It broke: mend it."),
        (SnapshotMismatch("It broke", "mend it", reason="of age"), "It broke: mend it."),
    ],
)
def test_it_reads_as_one_sentence_and_crosses_processes_whole(error, text):
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.cause, vars(copy)) == (text, "It broke", vars(error))


def test_a_front_adds_its_own_step_to_a_copy():
    error = GuestError("It broke", "OSError", cure="mend it")
    worded = error.with_cure("restart")
    assert (str(worded), worded.kind, error.cure) == ("It broke: mend it, and restart.", "OSError", "mend it")
