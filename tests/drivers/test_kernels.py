"""A machine outlives its kernels and carries several, on whichever driver ZEISH_VMM names."""

import asyncio
import os

import pytest

from zeish_kernel import AsyncSandbox, TimeoutException

pytestmark = pytest.mark.filterwarnings("ignore::zeish_kernel.EmulationWarning")

BOOT_ID = "open('/proc/sys/kernel/random/boot_id').read()"


async def test_snapshots_forks_and_pauses_carry_every_context_and_a_death_costs_one(template):
    async def values(box):
        return [(await box.run_code("x", context=context)).text for context in (None, other)]

    async with await AsyncSandbox.create(timeout=0) as box:
        other = await box.create_code_context()
        await box.run_code("x = 1; open('note', 'w').write('on disk')")
        await box.run_code("x = 2", context=other)
        command = await box.commands.run("cat", background=True, stdin=True)
        saved = await box.create_snapshot()

        fatal = await box.run_code("print('so far'); import ctypes; ctypes.string_at(0)")
        assert fatal.logs.stdout == ["so far\n"] and "SIGSEGV" in fatal.error.value
        assert await values(box) == [None, "2"] and await box.files.read("note") == "on disk"
        assert [one.pid for one in await box.commands.list()] == [command.pid]

        await box.restore(saved)
        await AsyncSandbox.delete_snapshot(saved.snapshot_id)
        async with (await box.fork())[0] as clone:
            await clone.run_code("x += 1", context=other)
            await clone.pause()
            assert await values(await clone.resume()) == ["1", "3"]
        assert await values(box) == ["1", "2"]

        deaf = asyncio.Event()
        cell = "import signal; signal.signal(2, signal.SIG_IGN); print(flush=True)\nwhile True: pass"
        stuck = asyncio.create_task(box.run_code(cell, context=other, on_stdout=lambda line: deaf.set()))
        await deaf.wait()
        with pytest.raises(TimeoutException):
            await box.run_code("x", context=other, timeout=1)
        assert (await box.run_code("x")).text == "1"
        await box.restart_code_context(other)
        assert "restarted" in (await stuck).error.value
        assert await values(box) == ["1", None] and await box.files.read("note") == "on disk"


def test_a_notebook_undoes_a_crash_and_restarts_with_no_boot(launch):
    kernel = launch(autosnapshot="every")
    boot, relay = kernel.value(BOOT_ID), kernel.pid  # Linux makes the id up at its first reading
    kernel.run("x = 1; open('/root/kept', 'w').write('on disk')")
    assert "SIGKILL" in kernel.attempt("x = 2\n!kill -9 -1").error
    kernel.run("%undo")
    assert kernel.value("x") == 1

    state = f"'x' in dir(), open('/root/kept').read(), {BOOT_ID}"
    kernel.restart()
    assert kernel.value(state) == (False, "on disk", boot) and kernel.pid == relay
    kernel.run("x = 3")
    kernel.manager.update_env(env={"ZEISH_ENVS": "CHANGED=yes"})
    kernel.restart()
    assert kernel.value(state) == (False, "on disk", boot) and kernel.pid != relay
    assert kernel.value("__import__('os').environ['CHANGED']") == "yes"


@pytest.mark.full
async def test_fifty_restores_in_a_row(template):
    async with await AsyncSandbox.create(timeout=0) as box:
        await box.run_code("import os; turns = []; log = open('log', 'ab+', 0)")
        saved = await box.create_snapshot()
        descriptors = []
        for _ in range(50):
            await box.restore(saved)
            assert (
                await box.run_code("turns.append(log.write(b'.')); turns, os.path.getsize('log')")
            ).text == "([1], 1)"
            descriptors.append(len(os.listdir("/proc/self/fd")))
        await AsyncSandbox.delete_snapshot(saved.snapshot_id)
    assert min(descriptors[-10:]) < min(descriptors[:10]) + 20
