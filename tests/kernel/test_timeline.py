"""Which snapshots a session takes, and which it keeps."""

import asyncio
import sqlite3

import pytest
from kernel.model_session import Rig

from zeish_kernel.errors import StoreFull
from zeish_kernel.kernel.history import History
from zeish_kernel.kernel.owner import Turn
from zeish_kernel.store import gc, limit, names, usage
from zeish_kernel.store.records import Ref
from zeish_kernel.store.store import Store


@pytest.fixture
async def rig(tmp_path):
    async with Rig(tmp_path) as rig:
        yield rig


async def tidied(rig):
    """The counts of the cells that its snapshots follow."""
    timeline = rig.session.timeline
    await timeline.settle()
    timeline.tidy()
    await timeline.upkeep.close(restart=True)
    return [entry.node.manifest.moment.count for entry in await timeline.entries()]


async def one_by_one(rig, *cells):
    for cell in cells:
        assert await rig.run(cell) == ["ok"]


async def test_a_batch_runner_gets_no_snapshot(rig):
    await rig.run(1, 2, 3, allow_stdin=False)
    await rig.session.default.hooks.idle()
    assert await tidied(rig) == []


async def test_the_snapshot_before_a_cell_replaces_that_of_the_pause(rig):
    await rig.run(1)
    await rig.session.default.hooks.idle()
    rig.values.append(7)
    await rig.run(2)
    assert await tidied(rig) == [0, 1]
    await rig.run("%undo")
    assert rig.values == [1, 7]


async def test_an_undo_says_when_its_snapshot_is_not_the_moments_own(rig):
    await rig.run(1, "%snapshot named", 2)
    lost = rig.session.history.past[-1].snapshot
    await rig.store.call(names.remove_nodes, rig.store, "scope", [lost])
    await rig.run("%undo")
    assert rig.values == [1] and "own snapshot is gone" in str(rig.heard[-3].content)


async def test_a_full_budget_thins_old_steps_out_and_keeps_the_start_of_a_run_all(tmp_path):
    async with Rig(tmp_path, autosnapshot_count=10) as rig:
        await one_by_one(rig, 1, 2, 3)
        await rig.run(*range(4, 44))
        kept = await tidied(rig)
        assert len(kept) == 10 and 3 in kept and kept[-5:] == [38, 39, 40, 41, 42]
        assert any(5 < count < 35 for count in kept)
        await rig.run("%undo --to 4")
        assert rig.values == [1, 2, 3]


async def test_a_store_over_its_limit_keeps_one_undo_wherever_that_leads(rig, monkeypatch):
    await one_by_one(rig, *range(1, 7), "%undo 4")
    await tidied(rig)  # one that is under way would meet the new limit with the targets of before the undo
    monkeypatch.setattr(usage, "limit", lambda store, setting: 1)
    assert len(await tidied(rig)) == 4 and "over `store_limit`" in rig.said[0]
    await rig.run("%undo")
    assert rig.values == [1]


@pytest.mark.parametrize("restart", [True, False])
async def test_the_limit_spares_the_undo_of_an_ended_kernel_only_while_its_disk_awaits_a_restart(
    tmp_path, restart
):
    async with Rig(tmp_path, "key", autosnapshot="every") as rig:
        await one_by_one(rig, *range(1, 5))
        if restart:
            await rig.session.snapshot(Turn.WAIT, [Ref("", "restart", "key")])
        await tidied(rig)
        rig.session.timeline.upkeep._protects = False  # as if it were killed
        rig.session._key = ""
        needed = rig.session.history.past[-1].snapshot

    def left():
        with Store(rig.store.home) as other:
            gc.collect(other)
            limit.enforce(other, 1)
            return {entry.node.id for entry in names.entries(other, "scope")}

    kept = await asyncio.to_thread(left)
    assert (needed in kept) == bool(kept) == restart and len(kept) <= 2


async def test_a_removed_snapshot_is_no_target(tmp_path):
    async with Rig(tmp_path, autosnapshot="off") as rig:
        await rig.run(1, "%snapshot only", 2)
        assert await rig.session.timeline.remove("only") == 1
        assert await rig.run("%undo") == ["SnapshotNotFound"]


async def test_a_snapshot_in_the_middle_of_a_cell_is_not_the_state_after_it(tmp_path):
    async with Rig(tmp_path, autosnapshot="idle") as rig:
        timeline = rig.session.timeline
        timeline.begin_step("", "")
        await rig.session.snapshot(Turn.HELD, [Ref("scope", "name", "midway")], exact=False)
        rig.values.append(1)
        timeline.end_step()
        await rig.session.default.hooks.idle()
        await rig.run(2, "%undo")
        assert rig.values == [1]


async def test_a_snapshot_that_a_death_overlaps_stands_for_no_state(tmp_path):
    async with Rig(tmp_path, autosnapshot="idle") as rig:

        async def die(may_fail):
            rig.session.guest.kill_python()

        await rig.run(1)
        rig.trouble, rig.countdown = die, 0
        await rig.session.default.hooks.idle()
        assert not rig.trouble and not rig.session.history.current


async def test_a_failed_automatic_snapshot_is_said_once_and_fails_nothing(rig):
    async def fail(may_fail):
        raise StoreFull("The disk is full", "free some space")

    for number in 1, 2:
        rig.trouble, rig.countdown = fail, 0
        assert await rig.run(number) == ["ok"]
    (line,) = rig.said
    assert "The disk is full" in line


async def test_what_is_recorded_inside_a_step_leads_back_to_before_it(tmp_path):
    async with Rig(tmp_path, "key") as rig:
        recorded = []

        async def look(may_fail):
            recorded.append(History.loads(rig.session._machines.note.of(rig.session.history).history))
            assert (tmp_path / "restart-key").read_text().count("running") == 1

        rig.trouble, rig.countdown = look, 1
        await rig.run(1)
        (entry,) = await rig.session.timeline.entries()
        assert [place.snapshot for place in (*recorded[0].past, recorded[0].here)] == [entry.node.id, None]


async def test_a_database_error_costs_one_round_of_upkeep_and_is_told_once(rig, monkeypatch):
    def fail(*args):
        raise sqlite3.OperationalError("disk I/O error")

    def rows(query):
        return rig.store.db.connection.execute(query)

    with monkeypatch.context() as patch:
        patch.setattr(gc, "collect", fail)
        for name in ("one", "two"):
            await rig.run(f"%snapshot {name}")
            await tidied(rig)
    (line,) = rig.said
    assert "disk I/O error" in line
    assert await rig.store.call(rows, "SELECT 1 FROM layers WHERE boot IS NOT NULL")

    await rig.session.timeline.remove("one")
    await tidied(rig)
    assert await rig.store.call(rows, "SELECT DISTINCT boot FROM layers") == [(None,)]
