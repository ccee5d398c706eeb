"""The timeline on a real store, with a number where the machine would be."""

import asyncio
import shutil
import sqlite3
import tempfile
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from store_model import DISK, PLATFORM

from zeish_kernel import settings
from zeish_kernel.base.home import Home
from zeish_kernel.errors import MachineError, SnapshotNotFound, StoreFull
from zeish_kernel.kernel.history import History
from zeish_kernel.kernel.timeline import Timeline
from zeish_kernel.store import gc, limit, names, usage
from zeish_kernel.store.qcow2 import Qcow2Writer
from zeish_kernel.store.records import Manifest, Moment, Ref
from zeish_kernel.store.store import Store


@pytest.fixture(autouse=True)
def small_reserve(monkeypatch):
    monkeypatch.setattr(gc, "RESERVE", 4096)


class Counter:
    """A `Subject` whose whole state is one number. Like a machine, it saves the state that it left only later."""

    def __init__(self, store):
        self.value, self.fault, self.recorded = 0, None, ""
        self._store, self._left = store, []

    def _publish(self, value, refs, node_id=None):
        with Qcow2Writer(disk := self._store.scratch(), DISK) as writer:
            writer.finish()
        manifest = Manifest(PLATFORM, Moment())
        parts = {"parent": None, "memory": None, "disk": disk, "state": b"%d" % value}
        self._store.unpin(node := self._store.publish(manifest, **parts, refs=refs, node_id=node_id))
        return node

    async def save(self, refs, message):
        if self.fault:
            raise self.fault
        return await self._store.call(self._publish, self.value, refs)

    async def switch(self, node, keep_as):
        if self.fault:
            raise self.fault
        if keep_as:
            self._left.append((self.value, [keep_as[1]], keep_as[0]))
        self.value = int(await self._store.call(self._store.state, node))

    def record(self, history):
        self.recorded = history.dumps()

    async def settle(self):
        while self._left:
            await self._store.call(self._publish, *self._left.pop(0))


class Rig:
    def __init__(self, folder, key="", **given):
        self.store, self.said = Store(Home(folder / "home"), lazy=True), []
        self.machine = Counter(self.store)
        loaded = settings.load(folder, arguments={"autosnapshot": "idle", "autosnapshot_count": 999, **given})
        self.timeline = Timeline(self.store, loaded, "scope", self.machine, self.said.append, key)
        self.timeline.record()

    def cell(self, value):
        self.timeline.begin_step()
        self.machine.value = value
        self.timeline.end_step()

    async def restore(self, name):
        await self.timeline.restore(await self.timeline.resolve(name))

    async def undo(self, steps):
        await self.timeline.undo(
            await self.timeline.route(lambda history, kept: history.route_back(steps, kept))
        )

    async def close(self):
        await self.timeline.close()
        self.store.close()


@pytest.fixture
async def rig(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    await rig.close()


async def test_a_store_over_its_limit_keeps_one_undo_wherever_that_leads(rig, monkeypatch):
    for value in range(1, 7):
        rig.cell(value)
        await rig.timeline.autosnapshot()
    await rig.undo(4)
    monkeypatch.setattr(usage, "limit", lambda store, setting: 1)
    await rig.timeline.settle()
    rig.timeline.tidy()
    await rig.timeline.close()
    assert len(await rig.timeline.entries()) == 4 and "over `store_limit`" in rig.said[0]
    await rig.undo(1)
    assert rig.machine.value == 1


@pytest.mark.parametrize("restart", [True, False])
async def test_the_limit_spares_the_undo_of_an_ended_kernel_only_while_its_disk_awaits_a_restart(
    tmp_path, restart
):
    rig = Rig(tmp_path, "key")
    for value in range(1, 5):
        rig.cell(value)
        await rig.timeline.autosnapshot()
    if restart:
        await rig.timeline.save([Ref("", "restart", "key")])
    await rig.timeline.close(restart=True)
    rig.timeline.history.variables_lost()
    rig.store.close()

    def left():
        with Store(rig.store.home) as other:
            gc.collect(other)
            limit.enforce(other, 1)
            return {entry.node.id for entry in names.entries(other, "scope")}

    kept = await asyncio.to_thread(left)
    assert len(kept) == 2 * restart and (rig.timeline.history.past[-1].snapshot in kept) == restart


async def test_a_removed_snapshot_is_no_target(rig):
    await rig.timeline.snapshot("only")
    rig.cell(1)
    assert await rig.timeline.remove("only") == 1
    with pytest.raises(SnapshotNotFound):
        await rig.undo(1)


async def test_a_snapshot_in_the_middle_of_a_cell_is_not_the_state_after_it(rig):
    rig.timeline.begin_step()
    await rig.timeline.snapshot("midway", ends_step=False)
    rig.machine.value = 1
    rig.timeline.end_step()
    await rig.timeline.autosnapshot()
    rig.cell(2)
    await rig.undo(1)
    assert rig.machine.value == 1


async def test_a_snapshot_that_a_death_overlaps_stands_for_no_state(rig):
    rig.cell(1)
    saving = asyncio.create_task(rig.timeline.autosnapshot())
    await asyncio.sleep(0)
    rig.machine.value = 0
    rig.timeline.variables_lost()
    await saving
    await rig.timeline.autosnapshot()
    rig.cell(2)
    await rig.undo(1)
    assert rig.machine.value == 0


async def test_a_failed_automatic_snapshot_is_said_once_and_fails_nothing(rig):
    rig.cell(1)
    rig.machine.fault = StoreFull("The disk is full", "free some space")
    for _ in range(2):
        await rig.timeline.autosnapshot()
    (line,) = rig.said
    assert "The disk is full" in line


async def test_what_is_recorded_inside_a_step_leads_back_to_before_it(rig):
    rig.cell(1)
    await rig.timeline.autosnapshot()
    before = rig.timeline.history.current
    rig.timeline.begin_step()
    recorded = History.loads(rig.machine.recorded)
    assert [place.snapshot for place in (*recorded.past, recorded.here)] == [None, before, None]


async def test_a_database_error_costs_one_round_of_upkeep_and_is_told_once(rig, monkeypatch):
    def fail(*args):
        raise sqlite3.OperationalError("disk I/O error")

    def rows(query):
        return rig.store.db.connection.execute(query)

    with monkeypatch.context() as patch:
        patch.setattr(gc, "collect", fail)
        for name in ("one", "two"):
            await rig.timeline.snapshot(name)
            await rig.timeline.close()
    (line,) = rig.said
    assert "disk I/O error" in line
    assert await rig.store.call(rows, "SELECT 1 FROM layers WHERE boot IS NOT NULL")

    await rig.timeline.remove("one")
    await rig.timeline.close()
    assert await rig.store.call(rows, "SELECT boot FROM layers") == [(None,)]


@dataclass
class State:
    value: int
    saved: bool = False


class Walk(RuleBasedStateMachine):
    """The model is a line of states up to the present, and a stack of the stretches that were undone."""

    def __init__(self):
        super().__init__()
        self.folder, self.runner = Path(tempfile.mkdtemp()), asyncio.Runner()
        self.rig, self.values = Rig(self.folder), count(1)
        self.line, self.redos, self.names = [State(0)], [], {}
        self.touched = False

    def teardown(self):
        self.runner.run(self.rig.close())
        pins = self.rig.store.db.connection.execute("SELECT * FROM pins").fetchall()
        self.runner.close()
        shutil.rmtree(self.folder)
        assert pins == []

    def _step_to(self, state):
        self.line.append(state)

    def _move(self, work, possible):
        """Returns whether it has moved. The state that is left gets a snapshot."""
        if possible and not self.rig.machine.fault:
            self.runner.run(work)
            self.line[-1].saved = True
            return True
        with pytest.raises(MachineError if possible else SnapshotNotFound):
            self.runner.run(work)
        return False

    @rule()
    def run_a_cell(self):
        self._step_to(State(value := next(self.values)))
        self.rig.cell(value)
        self.touched = True

    @rule()
    def lose_the_variables(self):
        if self.line[-1].saved:
            self._step_to(State(0))
        self.line[-1] = State(next(self.values))
        self.rig.machine.value = self.line[-1].value
        self.rig.timeline.variables_lost()
        self.touched = True

    @rule()
    def pause(self):
        self.runner.run(self.rig.timeline.autosnapshot())
        self.line[-1].saved |= self.touched and not self.rig.machine.fault
        self.touched = False

    @precondition(lambda self: not self.rig.machine.fault)
    @rule()
    def snapshot(self):
        name, _ = self.runner.run(self.rig.timeline.snapshot(None))
        assert name not in self.names
        self.names[name], self.line[-1].saved = self.line[-1].value, True

    @rule(data=st.data())
    def restore(self, data):
        name = data.draw(st.sampled_from([*self.names, "absent"]))
        if self._move(self.rig.restore(name), name in self.names):
            self._step_to(State(self.names[name], True))

    @rule(steps=st.integers(1, 3))
    def undo(self, steps):
        if self._move(self.rig.undo(steps), steps < len(self.line) and self.line[-1 - steps].saved):
            self.redos.append((self.line[-1 - steps].value, self.line[-steps:]))
            del self.line[-steps:]

    @rule()
    def redo(self):
        if self._move(self.rig.timeline.redo(), bool(self.redos)):
            target, undone = self.redos.pop()
            self.line += undone if self.line[-1].value == target else undone[-1:]

    @rule(failing=st.sampled_from([False, False, True]))
    def break_or_mend_the_machine(self, failing):
        self.rig.machine.fault = MachineError("It didn't start") if failing else None

    @rule()
    def collect(self):
        gc.collect(self.rig.store, thorough=True)

    @invariant()
    def the_machine_is_where_the_model_is(self):
        assert self.rig.machine.value == self.line[-1].value

    @invariant()
    def a_kill_now_would_leave_the_whole_history(self):
        assert self.rig.machine.recorded == self.rig.timeline.history.dumps()


Walk.TestCase.settings = hypothesis_settings(max_examples=40, stateful_step_count=40, deadline=None)
TestWalk = Walk.TestCase
