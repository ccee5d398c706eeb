"""How magics' lines and cells are read."""

import pytest

from zeish_guest.shell import fork_line
from zeish_kernel.errors import SnapshotNotFound
from zeish_kernel.kernel import history


def parse(line):
    return fork_line.parse(line, lambda word: word.replace("{n}", "3"))


def test_options_are_expanded_and_the_expression_is_not():
    fork = parse("--into=runs --jobs {n} --keep --collect 'a b/*.png' (a, b) in zip(f'm{n}', r'\\d{3}')")
    assert (fork.into, fork.jobs, fork.keep, fork.collect) == ("runs", 3, True, ["a b/*.png"])
    assert (fork.target, fork.expression) == ("(a, b)", "zip(f'm{n}', r'\\d{3}')")


def test_a_count_may_stand_before_its_options():
    fork = parse("{n} --timeout 1.5  # three")
    assert (fork.count, fork.timeout, fork.target) == (3, 1.5, "")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--job 2", "no option --job"),
        ("--jobs", "needs a value"),
        ("--into --keep", "needs a value"),
        ("--into 2x", "Python name"),
        ("--timeout nan", "seconds above 0"),
        ("0", "whole number from 1"),
        ("2 3", "Can't read '3'"),
        ("x in [1,", "no Python expression"),
        ("for x in y", "can't be bound"),
        ("x in [1] --keep", "must come before"),
    ],
)
def test_a_bad_line_says_what_is_wrong(line, message):
    with pytest.raises(ValueError, match=message):
        parse(line)


def test_only_cells_of_other_things_are_steps():
    assert not any(map(history.counts, ["", "# note", "%snapshot a\n\n%snapshots", "%undo 2", "%vm"]))
    assert all(map(history.counts, ["x = 1\n%snapshot", "%%fork\n1", "%time x", "%undone"]))


def test_undo_names_the_nearest_step_that_has_a_snapshot():
    steps = history.History(past=["a", None, "gone", None])
    with pytest.raises(SnapshotNotFound, match="just before the last cell: `%undo 4` has one"):
        steps.undo_target(1, lambda state: state != "gone")
    assert steps.undo_target(4, bool) == "a"
    steps.undone(4, "left")
    assert (steps.current, steps.past, steps.redo_target(bool)) == ("a", [], "left")
    steps.redone("a again")
    assert (steps.current, steps.past) == ("left", ["a again", None, "gone", None])
