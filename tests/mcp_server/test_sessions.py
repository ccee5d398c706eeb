"""`zeish mcp` over more than one start."""

import asyncio
import os
import signal
import subprocess
import uuid

import psutil
import pytest
from mcp_server.test_tools import session
from server.running import ZEISH, Server, until

from zeish_kernel import Sandbox
from zeish_kernel.base.deadlines import patience
from zeish_kernel.machine import folders

pytestmark = pytest.mark.filterwarnings("ignore:This sandbox runs under")


def refusal(*flags):
    return subprocess.run([*ZEISH, "mcp", *flags], capture_output=True, text=True, input="").stderr


def kill_server(flag):
    (process,) = [child for child in psutil.Process().children() if flag in child.cmdline()]
    os.kill(process.pid, signal.SIGKILL)


async def test_a_session_is_there_the_next_day_even_after_a_kill(template, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = "--session", (name := uuid.uuid4().hex), "--workspace", "add"
    async with session(*flags) as call:
        await call("run_code", code="x = 1")
        await call("snapshot", name="day1")
        await call("fork")
        code = "x = 2; open('a.csv', 'w').write('a'); __import__('time').sleep(999)"
        assert "In the user's project: a.csv" in await call("run_code", True, code=code, timeout=patience(1))
        kill_server(name)
    async with session(*flags) as call:
        assert await call("list_sandboxes") == "Sandboxes: main, clone-1\nSnapshots: day1"
        assert (await call("list_variables")).endswith("x: int = 2") and (tmp_path / "a.csv").exists()
        assert "Only in this clone" in await call("write_file", path="b.csv", text="b", sandbox="clone-1")
        await call("run_command", command="true", sandbox="clone-1")
        await call("undo", sandbox="clone-1")
        assert "No longer in the user's project, or held: a.csv" in await call("undo")
        assert await call("run_code", code="x") == "[result]\n1" and not [*tmp_path.glob("*.csv")]
        await call("run_code", code="x = 3; open('c.csv', 'w').write('c')")
        assert (tmp_path / "c.csv").exists()
        await call("restore", name="day1")
        assert await call("run_code", code="x") == "[result]\n1" and not [*tmp_path.glob("*.csv")]
    assert f"is for {tmp_path}" in refusal("--session", name)
    count = len(list(Sandbox.list_snapshots()))
    refusal("--session", name, "--forget")
    assert len(list(Sandbox.list_snapshots())) <= count - 3


@pytest.mark.full
async def test_a_session_on_a_server_and_a_start_from_a_snapshot(template, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with Sandbox.create() as box:
        box.run_code("x = 7")
        saved = box.create_snapshot(label := uuid.uuid4().hex[:20] + "z")
    async with session("--snapshot", label, "--workspace", "add") as call:
        assert (await call("run_code", code="open('x.txt', 'w').write(str(x))")).endswith("project: x.txt")
    Sandbox.delete_snapshot(saved.snapshot_id)
    assert (tmp_path / "x.txt").read_text() == "7" and "no snapshot" in refusal("--snapshot", label)
    with Server() as server:
        for variable, value in server.env.items():
            monkeypatch.setenv(variable, value)
        async with session("--session", label) as call:
            await call("run_code", code="x = 8")
            assert "Another `zeish mcp` has" in await asyncio.to_thread(refusal, "--session", label)
        async with session("--session", label) as call:
            assert await call("run_code", code="x") == "[result]\n8"
        assert refusal("--session", label, "--forget") == ""


@pytest.mark.full
async def test_a_first_boot_goes_on_when_its_client_gives_up(template, home):
    flags = "--preload", "false", "--memory", "1234M", "--disk", f"{2000 + int.from_bytes(os.urandom(2))}M"

    def builders():
        """Its memory tells them from those of other tests."""
        return {
            record.pid
            for _, record in folders.running(home)
            if (record.role, record.label, record.memory) == ("template", "zeish mcp", 1234 << 20)
        }

    async with session(*flags) as call:
        first = asyncio.create_task(call("run_code", code="1"))
        (builder,) = await asyncio.to_thread(until, builders)
        first.cancel()
    assert builders() == {builder}
    async with session(*flags) as call:
        retry = asyncio.create_task(call("run_code", code="1"))
        while not (await asyncio.wait([retry], timeout=0.2))[0]:
            assert builders() <= {builder}
        assert retry.result() == "[result]\n1"
