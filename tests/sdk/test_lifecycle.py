import os
import subprocess
import sys
import uuid

import psutil
import pytest
from server.running import until

from zeish_kernel import (
    EmulationWarning,
    InvalidArgumentException,
    NotFoundException,
    Sandbox,
    SandboxNotFoundException,
    SandboxNotRunningException,
    SandboxQuery,
    TemplateException,
    TimeoutException,
)


def test_snapshots_rewind_even_a_dead_or_stuck_sandbox(box):
    box.run_code("import os, signal, time; x = 1")
    box.files.write("a", "one")
    first = box.create_snapshot("base")
    box.run_code("x = 2")
    box.files.remove("a")
    second = box.create_snapshot("base")
    listed = [(one.snapshot_id, one.names) for one in box.list_snapshots(limit=1)]
    assert listed == [(first.snapshot_id, []), (second.snapshot_id, ["base"])]
    box.restore(first.snapshot_id)
    assert (box.run_code("x").text, box.files.read("a")) == ("1", "one")

    assert "panicked" in box.run_code("open('/proc/sysrq-trigger', 'wb', 0).write(b'c')").error.value
    with pytest.raises(SandboxNotRunningException, match="restore a snapshot"):
        box.commands.run("true")
    box.restore("base")
    with pytest.raises(TimeoutException):
        box.run_code("signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(10_000)", timeout=2)
    box.restore("base")
    assert box.run_code("x").text == "2"

    with Sandbox.create(template=first.snapshot_id) as other:
        assert Sandbox.delete_snapshot(first.snapshot_id) and not Sandbox.delete_snapshot(first.snapshot_id)
        assert other.run_code("x").text == "1"
        with pytest.raises(NotFoundException):
            other.restore("base")


def test_clones_fork_again_outlive_their_parent_and_keep_its_commands(box):
    box.run_code("x = [1]")
    # More than a pipe and the guest's buffer hold, so it ends only if its output is drained.
    waiting = "while [ ! -e go ]; do sleep 0.3; done; head -c 5000000 /dev/zero; echo end; touch ended"
    pid = box.commands.run(waiting, background=True).pid
    runs = box.map("x.append(6 // item); x", [2, 0])
    assert (runs[0].text, runs[1].error.name) == ("[1, 3]", "ZeroDivisionError")
    left, right = box.fork(count=2)
    with left, right:
        assert box.kill() and not box.kill()
        left.run_code("x.append(2)")
        with left.fork()[0] as grandchild:
            assert [one.run_code("x").text for one in (right, grandchild)] == ["[1]", "[1, 2]"]
            grandchild.files.write("go", "")
            until(lambda: grandchild.files.exists("ended"))
            ended = grandchild.commands.connect(pid).wait()
        assert ended.stdout[-5:] == "\0end\n" and "dropped" in ended.stderr
        assert not right.files.exists("go")


def test_pause_connect_metrics_and_lifetime(where):
    mark = {"test": uuid.uuid4().hex}
    with Sandbox.create(metadata=mark, allow_internet_access=False) as box:
        box.run_code("x = 4")
        (use,) = box.get_metrics()
        assert 0 < use.mem_used < use.mem_total <= 2 << 30 and use.cpu_count == 1
        assert box.pause() and not box.pause() and not box.is_running()
        (listed,) = Sandbox.list(SandboxQuery(mark))
        assert (listed.sandbox_id, listed.state) == (box.sandbox_id, "paused")
        with pytest.raises(SandboxNotRunningException, match="paused"):
            box.run_code("x")
        assert Sandbox.connect(box.sandbox_id).run_code("x").text == "4"
        box.connect().set_timeout(2)
        with pytest.raises(SandboxNotFoundException, match="`timeout` of 2 s"):
            box.run_code("import time; time.sleep(10_000)")
        assert not Sandbox.kill(box.sandbox_id)


def test_bad_arguments_are_refused_before_anything_starts(where):
    for template in ("no-such-image", "0" * 32):
        with pytest.raises(TemplateException):
            Sandbox.create(template)
    with pytest.raises(InvalidArgumentException, match="did you mean `memory`"):
        Sandbox.create(memroy="1G")
    with pytest.raises(InvalidArgumentException, match="can't be denied"):
        Sandbox.create(network={"deny_out": ["192.0.2.1"]})
    with pytest.raises(InvalidArgumentException, match="network"):
        Sandbox.create(network={"allow_out": ["no such thing"]})
    with pytest.raises(SandboxNotFoundException):
        Sandbox.connect("../absent")


@pytest.mark.skipif(os.environ["ZEISH_VMM"] != "qemu", reason="only emulation warns")
def test_emulation_warns_and_magics_can_be_allowed(where):
    with pytest.warns(EmulationWarning), Sandbox.create(magics=True) as box:
        assert not box.run_code("%snapshot mine").error
        (saved,) = box.list_snapshots()
        assert saved.names == ["mine"] and Sandbox.delete_snapshot(saved.snapshot_id)


@pytest.mark.full
@pytest.mark.parametrize("killed", [False, True])
def test_no_machine_outlives_its_program(template, killed):
    code = "from zeish_kernel import Sandbox; Sandbox.create(); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as program:
        assert program.stdout.readline()
        children = psutil.Process(program.pid).children(recursive=True)
        assert children
        program.kill() if killed else program.communicate(b"\n")
    assert program.returncode == (-9 if killed else 0)

    def alive(child):
        try:
            return child.is_running() and child.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    until(lambda: not any(map(alive, children)))
