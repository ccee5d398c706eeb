"""The ways back, with no store: a snapshot is any text, and a node has only its id."""

import json
from types import SimpleNamespace

import pytest

from zeish_kernel.errors import SnapshotNotFound
from zeish_kernel.kernel.history import History
from zeish_kernel.kernel.steps import MOST_STEPS, Step
from zeish_kernel.store.records import Moment


def node(snapshot):
    return SimpleNamespace(id=snapshot, created=0, manifest=SimpleNamespace(moment=Moment(count=7)))


def run(history, count, snapshot=None, replayable=True):
    history.add(step := Step("cell", count=count, code=f"cell {count}", replayable=replayable))
    history.saved(snapshot)
    return step


@pytest.fixture
def history():
    history = History()
    history.saved("start")
    return history


def test_a_replay_starts_at_the_nearest_snapshot_that_exists(history):
    run(history, 1, "one"), run(history, 2, "gone"), run(history, 3), run(history, 4)
    route = history.route_back(1, {"start", "one"})
    assert (route.place.snapshot, route.stay, [step.count for step in route.replay]) == (
        "one",
        history.past[-3],
        [2, 3],
    )


@pytest.mark.parametrize("obstacle", ["interrupt", "restart"])
def test_where_no_replay_leads_the_refusal_says_what_more_would_be_undone(history, obstacle):
    run(history, 1, replayable=obstacle != "interrupt")
    if obstacle == "restart":
        history.variables_lost()
    run(history, 2)
    with pytest.raises(SnapshotNotFound, match="`%undo 2` has one, but undoes 1 more"):
        history.route_back(1, {"start"})


def test_a_number_means_the_latest_cell_on_this_branch(history):
    old = [run(history, count, f"old {count}") for count in (1, 2, 3, 4, 5)]
    history.variables_lost()
    first, never_began, third = run(history, 1, "one"), run(history, 0), run(history, 3)
    found = [history.steps.numbered(count, history.here.step) for count in range(1, 7)]
    assert found == [first, third, third, old[3], old[4], None] and never_began not in found
    history.undone(history.route_back(2, {"one"}), node("one"))
    assert history.steps.numbered(3, history.here.step) is old[2]


def test_a_step_that_a_redo_jumped_over_can_still_be_reached(history):
    kept = {"one", "two", "three", "look"}
    _, _, third = (run(history, count, name) for count, name in enumerate(["one", "two", "three"], 1))
    history.undone(history.route_back(2, kept), node("one"))
    run(history, 2, "look")
    history.redone(node(history.redo_target(kept)))
    assert (history.current, history.route_back(1, kept).place.snapshot) == ("three", "look")
    history.undone(route := history.route_before(third, kept), node(route.place.snapshot))
    assert (history.current, history.redo_target(kept)) == ("two", "three")


def test_a_long_history_is_bounded_and_is_handed_over_short(history):
    for count in range(1, MOST_STEPS + 100):
        run(history, count, f"s{count}").code = "x" * 5000
    text = history.dumps()
    assert len(list(history.steps)) == MOST_STEPS and len(text) < 150_000
    heir, far = History.loads(text), f"s{MOST_STEPS + 99 - 500}"
    heir.undone(heir.route_back(500, {far}), node(far))
    assert heir.steps.get(heir.here.step).snapshots == [far]
    assert not any(step.replayable for step in heir.steps), "a cell that was cut short would be run"


def test_the_first_format_is_read():
    history = History.loads(json.dumps({"past": ["a", None], "future": [["d", ["c"]]], "current": "b"}))
    kept = set("abcd")
    assert (history.current, history.route_back(2, kept).place.snapshot) == ("b", "a")
    history.redone(node(history.redo_target(kept)))
    assert [place.snapshot for place in (*history.past, history.here)] == ["a", None, "b", "c", "d"]
