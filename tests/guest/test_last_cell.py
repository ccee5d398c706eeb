"""The record from which a dead kernel's last lines are read."""

from hypothesis import given, settings
from hypothesis import strategies as st

from zeish_guest import last_cell

PIECES = st.tuples(st.text(st.characters(codec="utf-8"), max_size=5), st.sampled_from([1, 1, 3000, 40_000]))


@settings(deadline=None)
@given(pieces=st.lists(PIECES, max_size=30))
def test_it_holds_the_true_end_of_what_was_printed(pieces, tmp_path_factory):
    path = str(tmp_path_factory.getbasetemp() / "last-cell")
    writer = last_cell.Writer(path)
    writer.begin("earlier")
    writer.add("stderr", "of another cell")
    writer.begin("fatal")
    for text, times in pieces:
        writer.add("stdout", text * times)
    printed, record = "".join(text * times for text, times in pieces), last_cell.read(path)
    assert (record["request"], record["stderr"]) == ("fatal", {"written": 0, "end": ""})
    written, end = record["stdout"].values()
    assert written == len(printed) and printed.endswith(end) and len(end) >= min(written, 16_000)


def test_a_record_that_the_kernel_has_overwritten_or_removed_is_still_read(tmp_path):
    (tmp_path / "record").write_bytes(b"\xff" * 300)
    assert len(last_cell.read(str(tmp_path / "record"))["stdout"]["end"]) <= 128 << 10
    assert last_cell.read(str(tmp_path / "absent")) == {}
