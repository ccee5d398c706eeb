"""Code contexts, and what becomes of a sandbox whose Python ends."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from server.running import until

from zeish_kernel import (
    AsyncSandbox,
    CommandExitException,
    Context,
    InvalidArgumentException,
    NotFoundException,
    Sandbox,
    SandboxException,
    TimeoutException,
)
from zeish_kernel.base.deadlines import patience
from zeish_kernel.kernel import cell_runner

pytestmark = pytest.mark.full


def is_alive(box, pid):
    return box.files.exists(f"/proc/{pid}")


def test_however_python_ends_only_its_variables_are_lost(box):
    box.files.write("note", "on disk")
    command = box.commands.run("cat", background=True, stdin=True)
    other = box.create_code_context()
    box.run_code("y = 'spared'", context=other)
    for cell, cause in [
        ("exit()", "exited with status 0"),
        ("os._exit(3)", "exited with status 3"),
        ("os.abort()", "killed by SIGABRT"),
    ]:
        assert box.run_code("import os; x = 1").execution_count == 1
        streamed = []
        fatal = box.run_code(f"print('so far'); display(7); {cell}", on_stdout=streamed.append)
        assert "".join(fatal.logs.stdout) == "".join(map(str, streamed)) == "so far\n"
        assert fatal.error.name == "KernelExited" and cause in fatal.error.value
    assert box.run_code("'x' in dir(), open('note').read()").text == "(False, 'on disk')"
    assert box.run_code("y", context=other).text == "'spared'"
    command.send_stdin("still here")
    command.close_stdin()
    assert command.wait().stdout == "still here"


def test_exit_ends_python_even_if_a_thread_would_keep_it(template, monkeypatch):
    monkeypatch.setattr(cell_runner, "_EXIT_SECONDS", 1)
    with Sandbox.create(timeout=0) as box:
        fatal = box.run_code(
            "import threading; threading.Thread(target=threading.Event().wait).start(); exit()"
        )
        assert "had to be killed" in fatal.error.value
        assert box.run_code("'threading' in dir()").text == "False"


def test_running_out_of_memory_names_the_setting(template):
    with Sandbox.create(timeout=0) as box:
        fatal = box.run_code("import numpy\nhoard = [numpy.ones(1 << 23) for _ in range(1000)]")
        assert "ran out of memory (the machine has 2 GiB): raise the `memory` setting" in fatal.error.value
        assert box.run_code("6 * 7").text == "42"


def test_a_signal_to_every_python_costs_only_the_kernels(template):
    with Sandbox.create(timeout=0) as box:
        other = box.create_code_context()
        command = box.commands.run("sleep 10000", background=True)
        for line in ("pkill python", "pkill -9 -x python3", "pkill -9 -f 'pytho[n]'; kill -9 1"):
            pids = [box.run_code("import os; x = os.getpid(); x", context=one).text for one in (None, other)]
            box.commands.run(line)
            until(lambda pids=pids: not any(is_alive(box, pid) for pid in pids))
            for context in (None, other):
                run = box.run_code("'x' in dir()", context=context)
                assert run.text == "False" and "was killed by SIG" in "".join(run.logs.stderr)
        assert [one.pid for one in box.commands.list()] == [command.pid]


def test_a_death_between_cells_leaves_no_trace_in_a_map_or_after_a_restore(template):
    with Sandbox.create(timeout=0) as box:
        box.run_code("x = 1")
        saved = box.create_snapshot()
        box.restart_code_context("default")
        box.commands.run("pkill -x python3; while pgrep -x python3; do sleep 0.1; done; sleep 0.5")
        assert [run.text for run in box.map("item", [7])] == ["7"]
        box.restore(saved)
        Sandbox.delete_snapshot(saved.snapshot_id)
        run = box.run_code("x")
        assert (run.text, run.logs.stderr) == ("1", [])


def test_a_python_that_dies_at_each_start_says_why_and_can_be_mended(template):
    with Sandbox.create(timeout=0) as box:
        path = (
            box.run_code("import site; print(site.getsitepackages()[0], end='')").logs.stdout[0] + "/bad.pth"
        )
        box.files.write(path, "import os; os.write(2, b'a broken package'); os._exit(9)\n")
        box.run_code("exit()")
        error = box.run_code("1").error
        assert "status 9 as it started (a broken package): undo what broke it" in error.value
        with pytest.raises(SandboxException, match="a broken package"):
            box.create_code_context()
        assert len(box.list_code_contexts()) == 1
        box.files.remove(path)
        assert box.run_code("6 * 7").text == "42"


def test_contexts_share_files_and_nothing_else(box):
    box.files.make_dir("project")
    other = box.create_code_context(cwd="project", language="python")
    assert (other.language, other.cwd) == ("python", "/home/user/project")
    assert box.list_code_contexts() == [Context("default", "python", "/home/user"), other]
    box.run_code("x = 1")
    assert box.run_code("x", context=other).error.name == "NameError"
    assert box.run_code("echo $A", "bash", context=other.id, envs={"A": "a"}).logs.stdout == ["a\n"]

    # Each cell ends only if the other runs meanwhile.
    meet = "import os, time\nopen({!r}, 'w')\nwhile not os.path.exists({!r}): time.sleep(0.1)"
    with ThreadPoolExecutor() as pool:
        first = pool.submit(box.run_code, meet.format("project/a", "project/b"))
        assert box.run_code(meet.format("b", "a"), context=other).error is first.result().error is None


def test_a_restart_or_a_removal_ends_that_contexts_processes_alone(box):
    other = box.create_code_context()
    spawn = "import subprocess; subprocess.Popen(['sleep', '10000'], start_new_session=True).pid"
    ours, theirs = (box.run_code(spawn, context=context).text for context in (None, other))
    box.restart_code_context("default")
    assert not is_alive(box, ours) and is_alive(box, theirs)
    assert box.run_code("subprocess").error and not box.run_code("subprocess", context=other).error
    box.remove_code_context(other)
    assert not is_alive(box, theirs) and len(box.list_code_contexts()) == 1

    for call in (box.restart_code_context, box.remove_code_context, lambda c: box.run_code("1", context=c)):
        with pytest.raises(NotFoundException, match="No context has the id"):
            call(other)
    with pytest.raises(InvalidArgumentException, match="no folder"):
        box.create_code_context(cwd="absent")
    with pytest.raises(InvalidArgumentException, match="cobol"):
        box.create_code_context(language="cobol")
    with pytest.raises(SandboxException, match="default context") as refused:
        box.remove_code_context("default")
    assert refused.value.cure == "restart it to empty it" and len(box.list_code_contexts()) == 1


async def test_restarts_that_overtake_a_starting_kernel_all_end(template):
    async def restart(delay):
        await asyncio.sleep(delay)
        with contextlib.suppress(SandboxException):  # a later one may overtake this one too
            await box.restart_code_context("default")

    async with await AsyncSandbox.create(timeout=0) as box:
        for step in (0.003, 0.02, 0.1):
            async with asyncio.timeout(patience(60)):
                await asyncio.gather(*(restart(n * step) for n in range(12)))
            assert (await box.run_code("6 * 7")).text == "42"
        assert (await box.commands.run("pgrep -c -x python3")).stdout == "1\n"


def test_a_snapshot_takes_a_busy_context_as_it_is_and_a_restore_drops_later_ones(template):
    cell = "import os, time\nprint(flush=True)\nwhile not os.path.exists('go'): time.sleep(0.1)\nx = 'done'"
    with Sandbox.create(timeout=0) as box, ThreadPoolExecutor() as pool:
        busy, begun = box.create_code_context(), threading.Event()
        running = pool.submit(box.run_code, cell, context=busy, on_stdout=lambda line: begun.set())
        begun.wait()
        saved = box.create_snapshot()
        later = box.create_code_context()
        box.restore(saved)
        Sandbox.delete_snapshot(saved.snapshot_id)
        assert "restored" in running.result().error.value
        assert later not in box.list_code_contexts()
        box.files.write("go", "")
        assert box.run_code("x", context=busy).text == "'done'"


def test_a_commands_timeout_ends_even_a_child_that_left_its_session(template):
    with Sandbox.create(timeout=0) as box:
        with pytest.raises(TimeoutException):
            box.commands.run("setsid sleep 10000 & sleep 10000", timeout=3)

        def none_sleeps():
            try:
                return not box.commands.run("pgrep -x sleep")
            except CommandExitException as exited:
                return exited.exit_code == 1

        until(none_sleeps)
