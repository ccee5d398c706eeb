"""How magics' lines and cells are read."""

import pytest

from zeish_guest.shell import fork_line
from zeish_kernel.kernel import magic_cells
from zeish_kernel.kernel.steps import Step
from zeish_kernel.magics import completion, looking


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
    assert not any(
        map(magic_cells.counts, ["", "# note", "%snapshot a\n\n%snapshots", "%undo 2", "%vm", "%diff"])
    )
    assert all(map(magic_cells.counts, ["x = 1\n%snapshot", "%%fork\n1", "%time x", "%undone", "%recover x"]))


def test_undo_is_read_with_no_python():
    assert magic_cells.host_request("%undo --replay --to 3") == {"op": "undo", "replay": True, "to": 3}
    assert magic_cells.host_request("%undo 2 --to 3") is None


def test_a_cell_only_looks_if_it_calls_nothing_unknown():
    looks = ["df", "df.head(3)\nprint(len(df), x[0])", "!ls -l data", "df?", "%whos"]
    acts = ["x = 1", "del x", "df.dropna(inplace=True)", "print(x.pop())", "!ls > a", "(y := 1)", "(" * 900]
    assert [code for code in looks + acts if looking.only_looks(Step("cell", code=code))] == looks


@pytest.mark.parametrize(
    ("code", "start"),
    [
        ("x = '😀'\n%restore lo", "lo"),
        ("%diff a ", ""),
        ("%recover df --from b", "b"),
        ("%%fork --keep --from b", "b"),
        ("%recover d", None),
        ("%restore {ru", None),
        ("%rest", None),
    ],
)
def test_where_a_snapshots_name_is_completed(code, start):
    assert completion.typed({"code": f"{code} more", "cursor_pos": len(code)}) == start
