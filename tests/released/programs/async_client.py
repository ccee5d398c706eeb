"""Uses the asynchronous SDK against the server that the environment names."""

import asyncio

from pytest import raises

import zeish_kernel as sdk
from zeish_kernel import AsyncSandbox


async def code(box):
    printed = asyncio.Queue()
    waiting = (
        "import os, time; x = 1; print('up', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.05)\nx"
    )
    running = asyncio.create_task(box.run_code(waiting, on_stdout=printed.put))
    # The cell can't end before this line has arrived, so it was streamed.
    assert (await printed.get()).line.startswith("up")
    await box.files.write("go", "")
    assert (await running).text == "1"
    assert (await box.run_code("1 / 0")).error.name == "ZeroDivisionError"


async def commands(box):
    printed = asyncio.Queue()
    command = await box.commands.run("echo up; cat", background=True, stdin=True, on_stdout=printed.put)
    assert await printed.get() == "up\n"
    await command.send_stdin("typed")
    await command.close_stdin()
    assert (await command.wait()).stdout == "up\ntyped"


async def files(box):
    await box.files.write("a/note", "précieux")
    assert await box.files.read("a/note") == "précieux"
    assert (
        b"".join([chunk async for chunk in await box.files.read("a/note", "stream")]) == "précieux".encode()
    )
    assert (await box.files.get_info("a")).type == sdk.FileType.DIR


async def snapshots_and_forks(box):
    saved = await box.create_snapshot()
    try:
        assert [one.snapshot_id for one in await box.list_snapshots().next_items()] == [saved.snapshot_id]
        await box.run_code("x = 2")
        async with (await box.fork())[0] as clone:
            await box.restore(saved)
            assert [(await one.run_code("x")).text for one in (box, clone)] == ["1", "2"]
    finally:
        assert await AsyncSandbox.delete_snapshot(saved.snapshot_id)


async def pause(box):
    assert await box.pause() and (await box.get_info()).state == sdk.SandboxState.PAUSED
    assert (await (await AsyncSandbox.connect(box.sandbox_id)).run_code("x")).text == "1"


async def errors(box):
    with raises(sdk.CommandExitException):
        await box.commands.run("false")
    with raises(sdk.FileNotFoundException):
        await box.files.read("absent")
    with raises(sdk.TimeoutException):
        await box.run_code("time.sleep(1000)", timeout=1)
    assert (await box.run_code("x")).text == "1"


async def main():
    async with await AsyncSandbox.create(timeout=0) as box:
        for step in (code, commands, files, snapshots_and_forks, pause, errors):
            await step(box)
            print(step.__name__)
    assert not await box.is_running()


asyncio.run(main())
