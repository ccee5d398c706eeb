"""A context's queue, with no machine."""

import asyncio
import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel.scripted import Scripted, settle

from zeish_kernel.base.deadlines import patience
from zeish_kernel.errors import MachineError
from zeish_kernel.kernel.cell import CellTimedOut
from zeish_kernel.kernel.envs_gate import EnvsGate
from zeish_kernel.kernel.kernel import KernelStopped

RESTARTED = KernelStopped("The context was restarted.")


@pytest.fixture
async def rig():
    async with Scripted() as rig:
        yield rig


async def test_cells_enter_one_at_a_time_and_an_error_aborts_only_the_cells_behind_it(rig):
    requests = [rig.send("a"), rig.send("b"), rig.ask("complete_request"), rig.send("c")]
    for error in (None, "ValueError"):
        await settle()
        rig.kernel.finish(error)
    await settle()
    assert [*map(rig.outcome, requests)] == ["ok", "ValueError", "ok", "aborted"]
    assert rig.ran == [("a", "alone"), ("b", "alone")]


@pytest.mark.parametrize("hook", ["before", "after", "ended"])
async def test_any_exception_ends_its_cell_and_no_other(rig, hook):
    rig.hooks.faults[hook] = ZeroDivisionError("not ours")
    runs = [asyncio.create_task(rig.context.run(code)) for code in "ab"]
    for _ in runs:
        await settle()
        rig.kernel.finish()
    faulty, later = await asyncio.wait_for(asyncio.gather(*runs), 10)
    assert faulty.error.name == "InternalError" and "not ours" in faulty.error.value
    assert later.error is None


async def test_a_client_that_raises_costs_no_other_its_reply(rig):
    async def broken(channel, message):
        raise RuntimeError

    rig.context.frontend.listeners.insert(0, broken)
    request = rig.send("a")
    await settle()
    rig.kernel.finish()
    await settle()
    assert rig.outcome(request) == "ok"


async def test_a_death_fails_its_cell_before_the_restart_is_announced(rig):
    request = rig.send("fatal")
    await settle()
    rig.kernel.die()
    await settle()
    assert rig.outcome(request) == "KernelExited" and len(rig.kernels) == 2
    assert rig.heard[-2].is_idle and rig.heard[-1].content == {"execution_state": "restarting"}


async def test_a_kernel_that_dies_at_each_start_is_tried_once_for_each_cell(rig):
    rig.broken = True
    rig.send("fatal")
    await settle()
    rig.kernel.die()
    await settle()
    questions = [rig.ask("complete_request") for _ in range(3)]
    await settle()
    assert rig.starts == 2 and {*map(rig.outcome, questions)} == {"KernelStartFailed"}
    cells = [rig.send("a"), rig.send("b")]
    await settle()
    assert rig.starts == 3 and [*map(rig.outcome, cells)] == ["KernelStartFailed", "aborted"]
    assert rig.restarts_announced == 1

    rig.broken = False
    rig.send("mended")
    await settle()
    assert rig.ran == [("fatal", "alone"), ("mended", "alone")]


async def test_a_kernel_that_dies_just_after_each_start_makes_no_loop(rig):
    for _ in range(5):
        rig.kernel.die()
        await settle()
    assert rig.starts == 1


async def test_a_cancel_withdraws_a_waiting_cell_and_interrupts_a_running_one(rig):
    running, waiting, last = (asyncio.create_task(rig.context.run(code)) for code in "abc")
    for task in (waiting, running):
        await settle()
        task.cancel()
    await settle()
    rig.kernel.finish()
    assert (await last).error is None and rig.ran == [("a", "alone"), ("c", "alone")]


@pytest.mark.parametrize("turns", range(25))
async def test_a_cell_that_is_given_up_at_any_moment_is_not_left_running(rig, turns):
    run = asyncio.create_task(rig.context.run("a"))
    await settle(turns)
    run.cancel()
    await settle()
    assert not rig.kernel.cell and not rig.context.busy


@pytest.mark.parametrize("obstacle", ["cell", "snapshot", "start", None])
async def test_a_timeout_says_whether_the_cell_began(rig, obstacle):
    async with contextlib.AsyncExitStack() as stack:
        if obstacle == "cell":
            rig.send("first")
        elif obstacle == "snapshot":
            await stack.enter_async_context(rig.context.between_cells())
        elif obstacle == "start":
            await rig.context.stop_kernel(RESTARTED)
            rig.may_start.clear()
        run = asyncio.create_task(rig.context.run("late", timeout=0.01 if obstacle else patience(0.3)))
        with pytest.raises(CellTimedOut, match="never ran" if obstacle else "was interrupted") as late:
            await run
    assert bool(rig.kernel.cell) == (obstacle == "cell")
    rig.may_start.set()
    rig.kernel.finish()
    await settle()
    assert (("late", "alone") in rig.ran) == bool(late.value.execution) == (not obstacle)


async def test_the_gate_waits_for_cells_with_envs_and_holds_back_only_those():
    gate, saved = EnvsGate(), asyncio.Event()

    async def save():
        async with gate.closed():
            entered.append(True)
            await saved.wait()

    async with Scripted(gate) as rig:
        cells = [("a", {"A": "1"}), ("b", None), ("c", {"A": "1"})]
        entered, runs = [], [asyncio.create_task(rig.context.run(code, envs=envs)) for code, envs in cells]
        await settle()
        saving = asyncio.create_task(save())
        await settle()
        assert not entered
        for _ in "ab":
            rig.kernel.finish()
            await settle()
        assert entered and [code for code, _ in rig.ran] == ["a", "b"]
        saved.set()
        await saving
        await settle()
        rig.kernel.finish()
        assert not any(run.error for run in await asyncio.gather(*runs))


async def test_between_cells_waits_for_the_running_one_and_holds_the_next_back(rig):
    async def look():
        async with rig.context.between_cells():
            await settle()
            return [code for code, _ in rig.ran]

    rig.send("a"), rig.send("b")
    await settle()
    looking = asyncio.create_task(look())
    await settle()
    assert not looking.done()
    rig.kernel.finish()
    assert await looking == ["a"]


async def test_a_cancelled_cell_leaves_its_kernel_starting(rig):
    await rig.context.stop_kernel(RESTARTED)
    rig.may_start.clear()
    for _ in range(3):
        run = asyncio.create_task(rig.context.run("a"))
        await settle()
        run.cancel()
        await settle()
    rig.may_start.set()
    await settle()
    assert rig.starts == 2 and rig.context.slot.kernel


@pytest.mark.parametrize("client", ["notebook", "program"])
async def test_a_death_that_overtakes_a_cell_fails_a_notebooks_and_moves_a_programs(rig, client):
    async with rig.context.between_cells():
        run = asyncio.create_task(rig.context.run("a")) if client == "program" else None
        request = None if run else rig.send("a")
        await settle()
        rig.kernel.die()
    await settle()
    rig.kernel.finish()
    if run:
        assert (await run).error is None and rig.ran == [("a", "alone")]
    else:
        assert rig.outcome(request) == "KernelExited" and rig.ran == []


async def test_a_context_that_ends_answers_the_cell_whose_files_are_still_coming_out(rig):
    async def after(cell, reply):
        await cell.interruptibly(asyncio.Event().wait())

    rig.hooks.after = after
    runs = [asyncio.create_task(rig.context.run(code)) for code in "ab"]
    await settle()
    rig.kernel.finish()
    await settle()
    rig.context.close(RESTARTED)
    await rig.context.finish()
    assert all(run.error for run in await asyncio.gather(*runs))


async def test_a_stop_that_the_contexts_end_overtakes_returns(rig):
    rig.kill = asyncio.Event().wait
    stopping = asyncio.create_task(rig.context.stop_kernel(RESTARTED))
    await settle()
    rig.context.close(RESTARTED)
    await rig.context.finish()
    del rig.kill
    assert await stopping is None


async def test_a_closed_context_answers_all_with_its_reason(rig):
    requests = [rig.send("a", stop_on_error=False), rig.send("b"), rig.ask("inspect_request")]
    await settle()
    rig.context.close(reason := MachineError("The VMM was killed", "restart"))
    rig.kernel.abandon(reason)
    await rig.context.drained()
    requests.append(rig.send("late"))
    await settle()
    assert {*map(rig.outcome, requests)} == {"MachineError"}


ACTIONS = st.sampled_from(["send", "send", "send lenient", "finish", "fail", "interrupt", "die", "restart"])


def act(rig, action, requests, tasks):
    if action.startswith("send"):
        requests.append(rig.send(str(len(requests)), stop_on_error=action == "send"))
    elif action in ("finish", "fail"):
        rig.kernel.finish("ValueError" if action == "fail" else None)
    elif action == "interrupt":
        rig.context.interrupt()
    elif action == "die":
        rig.kernel.die()
    else:
        tasks.append(asyncio.create_task(rig.context.stop_kernel(RESTARTED)))


class Model:
    """The queue as a list, whose first cell is running."""

    ENDINGS = {"finish": "ok", "fail": "ValueError", "interrupt": "KeyboardInterrupt", "die": "KernelExited"}

    def __init__(self):
        self.outcomes, self.ran, self._queue = [], [], []

    def act(self, action):
        if action.startswith("send"):
            self._queue.append((len(self.outcomes), action == "send"))
            self.outcomes.append(None)
        elif action == "restart":
            self._end_all("KernelStopped")
        elif self._queue:
            cell, stops = self._queue.pop(0)
            self.outcomes[cell] = self.ENDINGS[action]
            if stops and action != "finish":
                self._end_all("aborted")
        if self._queue and self._queue[0][0] not in self.ran:
            self.ran.append(self._queue[0][0])

    def _end_all(self, outcome):
        while self._queue:
            self.outcomes[self._queue.pop()[0]] = outcome


@settings(max_examples=200, deadline=None)
@given(st.lists(ACTIONS, max_size=25))
def test_the_queue_matches_a_plain_list(actions):
    async def walk():
        model, requests, tasks = Model(), [], []
        async with Scripted() as rig:
            for action in actions:
                act(rig, action, requests, tasks)
                model.act(action)
                await settle()
                assert [*map(rig.outcome, requests)] == model.outcomes
                assert rig.ran == [(str(cell), "alone") for cell in model.ran]

    asyncio.run(walk())


@settings(max_examples=400, deadline=None)
@given(st.lists(st.tuples(ACTIONS, st.integers(0, 12)), max_size=25))
def test_however_events_overlap_each_cell_runs_at_most_once_and_gets_one_answer(steps):
    async def walk():
        requests, tasks = [], []
        async with Scripted() as rig:
            for action, turns in steps:
                act(rig, action, requests, tasks)
                await settle(turns)
            await asyncio.gather(*tasks)
            for _ in requests:
                await settle()
                rig.kernel.finish()
            await settle()
            assert {*map(rig.outcome, requests)} <= {*Model.ENDINGS.values(), "KernelStopped", "aborted"}
            ran = [int(code) for code, company in rig.ran if company == "alone"]
            assert ran == sorted({*ran}) and len(ran) == len(rig.ran)

            last = rig.send("last")
            await settle()
            rig.kernel.finish()
            await settle()
            assert rig.outcome(last) == "ok"

    asyncio.run(walk())
