"""The report of a test that runs out of time. Such faults are rare, so it must work the first time."""

import os
import subprocess

import pytest
from nested import PYTHONPATH, suite

pytestmark = pytest.mark.full

INNER = """
import asyncio, pytest
from zeish_kernel import AsyncSandbox

async def for_ever():
    await asyncio.Event().wait()

@pytest.fixture
async def stuck(kernel):
    kernel.until_printed(kernel.send('print(1, flush=True); import time; time.sleep(600)'), '1')
    task = asyncio.create_task(for_ever())
    async with await AsyncSandbox.create() as box:
        await box.commands.run("echo last words > /dev/console", user="root")
        yield task

@pytest.mark.timeout(1, func_only=True)
async def test_waits(stuck):
    await stuck
"""


def test_it_has_what_each_task_waits_for_and_the_guests_console(template, tmp_path):
    (tmp_path / "test_inner.py").write_text(INNER)
    done = subprocess.run(
        [*suite.PYTEST, "-p", "conftest", "--asyncio-mode=auto"],
        cwd=tmp_path,
        env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": PYTHONPATH},
        capture_output=True,
        text=True,
    )
    tasks, _, console = done.stdout.partition("Waiting tasks")[2].partition("Console of kernel")
    assert "in for_ever" in tasks and "last words" in console, done.stdout + done.stderr
    assert "cell_runner.py" in done.stdout.partition(" Relay ")[2], done.stdout
