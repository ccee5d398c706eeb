"""Each transition happens whole or changes nothing, whatever comes at whichever of its steps."""

import asyncio
import contextlib
from dataclasses import dataclass
from itertools import count
from random import Random
from types import SimpleNamespace
from unittest import mock

import pytest
from kernel.model_session import Rig

from zeish_kernel.errors import MachineError, ZeishError
from zeish_kernel.kernel.handover import Note
from zeish_kernel.kernel.history import History
from zeish_kernel.kernel.message import Message
from zeish_kernel.kernel.owner import Turn
from zeish_kernel.kernel.page import Page
from zeish_kernel.link import Reply
from zeish_kernel.magics import replay_check
from zeish_kernel.magics.replay_check import check
from zeish_kernel.store import gc, names

TROUBLES = "slow", "interrupt", "cancel", "failure"


def trouble_of(kind, rig, task=None):
    async def trouble(may_fail):
        if kind == "failure" and may_fail:
            raise MachineError("The machine didn't start")
        if kind == "slow":
            await asyncio.sleep(0.06)  # longer than the upkeep's wait, and than a look at a stopped cell
        elif kind == "cancel" and task:
            task.cancel()
        elif kind in ("interrupt", "cancel"):
            rig.session.default.interrupt()

    return trouble


def back(steps):
    return lambda history, kept: history.route_back(steps, kept)


async def attempt(rig, how, trouble=None, at=0):
    """By a magic, or by a call as the panel and the SDK make it. Returns whether it says that it has happened."""
    if isinstance(how, str):
        rig.trouble, rig.countdown = trouble and trouble_of(trouble, rig), at
        return await rig.run(how) == ["ok"]
    task = asyncio.create_task(how(rig.session.moves))
    rig.trouble, rig.countdown = trouble and trouble_of(trouble, rig, task), at
    await asyncio.wait([task])
    return None if task.cancelled() else not task.exception()


MOVES = {
    "%restore one": ("%restore one", [1]),
    "%undo": ("%undo", [1, 2, 3]),
    "%redo": ("%redo", [1, 2, 3, 4, 5]),
    "%vm reset": ("%vm reset", []),
    "%undo --replay": ("%undo 2 --replay", [1, 2]),
    "undo": (lambda moves: moves.undo(Turn.STOP, back(1), may_replay=False), [1, 2, 3]),
    "replay": (lambda moves: moves.undo(Turn.WAIT, back(2), may_replay=True), [1, 2]),
}


@pytest.mark.parametrize("trouble", TROUBLES[1:])
@pytest.mark.parametrize("move", MOVES)
async def test_trouble_at_each_step_of_a_move(tmp_path, move, trouble):
    how, target = MOVES[move]
    for at in count():
        async with Rig(tmp_path / str(at)) as rig:
            await rig.run(1, "%snapshot one", 2)
            rig.too_large = True
            await rig.run(3)
            rig.too_large = False
            await rig.run(4, 5, "%undo")
            await rig.session.timeline.settle()
            past, future = (len(part) for part in rig.session.history.line()[::2])
            moved = await attempt(rig, how, trouble, at)
            came, rig.trouble = not rig.trouble, None
            assert rig.values in ([1, 2, 3, 4], target) and moved in (None, rig.values == target)
            if rig.values != target:
                assert [len(part) for part in rig.session.history.line()[::2]] == [past, future]
                assert await rig.run("%redo") == ["ok"] and rig.values == [1, 2, 3, 4, 5]
            else:
                assert not target or rig.workspace.files == tuple(target)
                assert await rig.run("%redo" if "undo" in move or move == "replay" else "%undo") == ["ok"]
                assert rig.values == [1, 2, 3, 4]
        if not came:
            assert at >= 2 and moved
            break


@pytest.mark.parametrize("ending", ["restart", "shutdown"])
@pytest.mark.parametrize("at", range(4))
async def test_a_restart_or_the_end_waits_for_a_move_that_has_committed(tmp_path, at, ending):
    async with Rig(tmp_path) as rig:
        await rig.run(1, 2)
        endings = []

        async def end(may_fail):
            endings.append(asyncio.create_task(getattr(rig.session, ending)()))

        rig.trouble, rig.countdown = end, at
        (outcome,) = await rig.run("%undo")
        await rig.session.timeline.settle()
        assert await endings[0] is not False
        assert (outcome == "ok") == bool(rig.session.history.future) == (at >= 2)
        if ending == "restart":
            assert await rig.run("%undo") == ["ok"] and rig.values == ([1] if outcome == "ok" else [1, 2])


async def test_an_interrupt_too_late_for_a_move_stops_the_cells_behind_it(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.run(1, 2)
        rig.trouble, rig.countdown = trouble_of("interrupt", rig), 2
        assert await rig.run("%undo", 3) == ["ok", "aborted"] and rig.values == [1]


async def test_a_move_passes_a_cell_that_ignores_its_interrupt(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.run(1)
        stuck, behind = rig.send("stuck"), rig.send(2)
        while not rig.session.default.current or not rig.session.default.current.in_kernel:
            await asyncio.sleep(0.001)
        await rig.session.moves.undo(Turn.STOP, back(1), may_replay=False)
        assert [await rig.outcome(stuck), await rig.outcome(behind)] == ["KeyboardInterrupt", "aborted"]
        assert await rig.run(3) == ["ok"] and rig.values == [1, 3]


async def test_a_magic_of_a_cell_that_was_passed_does_nothing(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.run(1, "%snapshot one", 2)
        stuck, asked = rig.send("stuck"), []
        while not rig.session.default.current or not rig.session.default.current.in_kernel:
            await asyncio.sleep(0.001)

        async def ask(may_fail):
            request = Reply({"op": "restore", "name": "one"}, [])
            asked.append(asyncio.create_task(rig.session.guest.handler(request)))

        rig.trouble, rig.countdown = ask, 0
        await rig.session.moves.undo(Turn.STOP, back(1), may_replay=False)
        await asyncio.wait(asked)
        assert await rig.outcome(stuck) == "KeyboardInterrupt" and rig.values == [1, 2]


async def test_a_move_passes_a_request_that_waits_for_a_callback(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.run(1, 2)
        rig.session.default.submit("shell", Message.new("complete_request", {"code": "stuck"}))
        while not rig.session.guest.kernel.pending:
            await asyncio.sleep(0.001)
        await asyncio.wait_for(rig.session.moves.undo(Turn.STOP, back(1), may_replay=False), 30)
        assert await rig.run(3) == ["ok"] and rig.values == [1, 3]


async def test_a_programs_cell_that_a_move_overtakes_says_that_it_never_ran(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.run(1, 2)
        with rig.session.default.holding_queue():
            waiting = asyncio.create_task(rig.session.default.run("3"))
            await rig.session.moves.undo(Turn.STOP, back(1), may_replay=False)
        assert "never ran" in (await waiting).error.value and rig.values == [1]


async def test_the_files_follow_a_move_though_the_page_fails(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.run(1, 2)
        with mock.patch.object(Page, "finish", side_effect=MachineError("It is gone")):
            assert await rig.run("%undo") == ["ok"] and rig.workspace.files == (1,)
        assert "The page may not have followed" in "".join(rig.said)


async def test_an_undo_says_so_when_the_moments_own_snapshot_failed(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.run(1)
        await rig.session.default.hooks.idle()
        rig.values.append(99)
        rig.trouble, rig.countdown = trouble_of("failure", rig), 0
        await rig.run(2)
        assert (await rig.session.moves.undo(Turn.WAIT, back(1), may_replay=False)).route.stale


async def test_a_replay_longer_than_the_budget_keeps_the_state_that_it_left(tmp_path):
    async with Rig(tmp_path, autosnapshot_count=2) as rig:
        await rig.run("%snapshot start")
        rig.too_large = True
        await rig.run(*range(8))
        rig.too_large = False
        assert await rig.run("%undo --replay") == ["ok"] and rig.values == [*range(7)]
        await rig.session.timeline.upkeep.close(restart=False)
        assert await rig.run("%redo") == ["ok"] and rig.values == [*range(8)]


async def test_a_replay_is_checked_against_the_saved_state_and_never_clears_a_doubt(tmp_path):
    async def inventories(self, *snapshots):
        assert set(snapshots) <= await rig.store.call(names.reachable, rig.store, "scope")
        return [SimpleNamespace(variables={}, more=0)] * 3

    async def slow_to_save(*arguments):
        await asyncio.sleep(0.3)
        return await save(*arguments)

    async with Rig(tmp_path, autosnapshot="off") as rig:
        await rig.run("%snapshot start", 1, 2, 3, 4)
        rig.session.history.steps.numbered(2, rig.session.history.here.step).output = 7
        save, rig.session.machine.snapshot = rig.session.machine.snapshot, slow_to_save
        with (
            mock.patch.object(replay_check, "check", check),
            mock.patch.object(replay_check.Inventories, "of", inventories),
        ):
            assert await rig.run("%undo --replay", "%undo --replay") == ["ok", "ok"]
        newest_first = rig.session.history.steps.branch(rig.session.history.here.step)
        assert [step.differs for step in newest_first] == [False, True, False]


@dataclass
class Stay:
    values: list
    step: object
    saved: bool = True
    snapshot: bool = False
    """It has one already, so the next cell takes another however large the machine is."""


class Walk:
    """The model is a line of stays up to the present, and a stack of the stretches that were undone."""

    def __init__(self, rig, random):
        self.rig, self.random, self.numbers = rig, random, count(1)
        self.line, self.redos, self.names = [Stay([], object(), snapshot=True)], [], {}

    def _trouble(self):
        return self.random.choice([None, None, *TROUBLES]), self.random.randrange(4)

    async def _move(self, how, target):
        """Returns whether it has moved."""
        rig, (trouble, at) = self.rig, self._trouble()
        line = rig.session.history.line()
        said = await attempt(rig, how, trouble, at)
        rig.trouble, moved = None, rig.session.history.line() != line
        assert said in (None, moved) and (
            moved == bool(target) or (trouble not in (None, "slow") and not moved)
        )
        if moved:
            self.line[-1].saved = self.line[-1].snapshot = True
        return moved

    async def run_all(self):
        rig, numbers = self.rig, [next(self.numbers) for _ in range(self.random.choice([1, 1, 2, 5]))]
        rig.too_large = self.random.random() < 0.2
        if self.random.random() < 0.3:
            rig.trouble, rig.countdown = trouble_of("interrupt", rig), self.random.randrange(2 * len(numbers))
        steps = len(rig.session.history.past)
        outcomes = await rig.run(*numbers)
        for number, outcome in zip(numbers[: len(rig.session.history.past) - steps], outcomes, strict=False):
            here = self.line[-1]
            here.saved = here.snapshot = here.snapshot or not rig.too_large
            self.line.append(Stay(here.values + [number] * (outcome == "ok"), object()))
        await rig.session._owner.caught_up()
        rig.trouble, rig.too_large = None, False
        self.line[-1].snapshot = bool(rig.session.history.current)

    async def work_between_cells(self):
        self.rig.values.append(number := next(self.numbers))
        self.line[-1].values = [*self.line[-1].values, number]

    async def pause(self):
        await self.rig.session.default.hooks.idle()
        self.line[-1].snapshot = bool(self.rig.session.history.current)

    async def snapshot(self):
        name = f"s{next(self.numbers)}"
        await attempt(self.rig, f"%snapshot {name}", *self._trouble())
        self.rig.trouble = None
        if any(name in entry.names for entry in await self.rig.session.timeline.entries()):
            here = self.line[-1]
            self.names[name], here.snapshot = (here.values, here.step), True

    async def restore(self):
        name = self.random.choice([*self.names, "absent"])
        if await self._move(f"%restore {name}", name in self.names):
            self.line.append(Stay(*self.names[name], snapshot=True))

    async def undo(self):
        steps = self.random.randint(1, 3)
        how = self.random.choice(
            [f"%undo {steps}", lambda moves: moves.undo(Turn.STOP, back(steps), may_replay=False)]
        )
        if await self._move(how, steps < len(self.line) and self.line[-1 - steps].saved):
            self.redos.append((self.line[-1 - steps].step, self.line[-steps:]))
            del self.line[-steps:]

    async def redo(self):
        if await self._move(self.random.choice(["%redo", lambda moves: moves.redo(Turn.WAIT)]), self.redos):
            target, undone = self.redos.pop()
            self.line += undone if self.line[-1].step is target else undone[-1:]

    async def collect(self):
        with contextlib.suppress(ZeishError):
            await asyncio.to_thread(gc.collect, self.rig.store, thorough=True)

    def check(self):
        rig, history = self.rig, self.rig.session.history
        assert (rig.values, len(history.past)) == (self.line[-1].values, len(self.line) - 1)
        assert (
            History.loads(Note.loads((rig.folder / "restart-key").read_text()).history).line()
            == history.line()
        )


@pytest.mark.parametrize("seed", range(12))
async def test_a_random_walk_with_run_all_work_between_cells_and_trouble(tmp_path, seed):
    random = Random(seed)
    async with Rig(tmp_path, "key") as rig:
        walk = Walk(rig, random)
        actions = [walk.run_all, walk.undo] * 3 + [walk.work_between_cells, walk.redo] * 2
        for action in random.choices([*actions, walk.pause, walk.snapshot, walk.restore, walk.collect], k=60):
            print(action.__name__)
            await action()
            walk.check()
