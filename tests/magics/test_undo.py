import asyncio
import contextlib
import os
import re
import signal
import time

import numpy as np
import pytest
from provisioner.client_messages import panel

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.home import Home
from zeish_kernel.kernel.session import Session
from zeish_kernel.machine.machine import Machine
from zeish_kernel.magics import Magics
from zeish_kernel.runtime import Runtime
from zeish_kernel.settings import Settings, load
from zeish_kernel.store import names
from zeish_kernel.store.store import Store


def snapshots(kernel):
    with Store(kernel.home) as store:
        return names.entries(store, kernel.settings["snapshot_scope"])


def test_undo_and_redo_walk_the_cells(launch):
    kernel = launch(autosnapshot="every")
    for n in range(1, 5):
        kernel.run(f"x = {n}")
    kernel.run("%snapshots")
    walk = [
        ("%undo", 3),
        ("%undo 2", 1),
        ("%redo", 3),
        ("%redo", 4),
        ("%undo 2", 2),
        ("x = 9", 9),
        ("%undo", 2),
        ("%redo", 9),
        ("%redo", 4),
        ("%undo", 9),
        ("%undo --to 2", 1),
        ("%redo", 9),
        ("%undo", 2),
    ]
    for cell, expected in walk:
        kernel.run(cell)
        assert kernel.value("x") == expected, cell
    assert "only 2 steps" in kernel.attempt("%undo 3").error
    assert "the kernel's start" in kernel.run("%undo 2").shown
    assert kernel.value("'x' in dir()") is False


def test_idle_takes_one_after_a_pause_and_undo_survives_rm_rf(launch):
    kernel = launch(autosnapshot="idle")
    for request in [kernel.send(f"import os; x = {n}") for n in range(4)]:
        kernel.wait(request)
    deadline = time.monotonic() + patience(30)
    while not snapshots(kernel) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert [entry.node.manifest.moment.count for entry in snapshots(kernel)] == [4]
    assert (
        "`%undo --to 4 --replay` goes back to the kernel's start and runs [1] to [3] again"
        in kernel.attempt("%undo").error
    )

    kernel.run("!rm -rf /usr/bin /usr/sbin /etc /home /root")
    assert kernel.value("os.path.exists('/usr/bin/ls')") is False
    kernel.run("%undo")
    assert "passwd" in kernel.run("!ls /etc").stdout and kernel.value("x") == 3


def test_undo_says_what_it_undid_and_looking_keeps_redo(launch):
    kernel = launch(autosnapshot="every")
    for cell in ("data = [1]", "data = None", "data", "print(data)"):
        kernel.run(cell)
    shown = kernel.run("%undo").shown
    assert "Undid [4] print(data)" in shown and "`%undo 2` takes back [2] data = None" in shown
    shown = kernel.run("%undo --to 2").shown
    assert (
        "after cell [1]" in shown
        and "Undid [3] data\nUndid [2] data = None" in shown
        and "looked" not in shown
    )
    assert kernel.run("print(data)").stdout == "[1]\n"
    kernel.run("%redo")
    assert kernel.value("data") is None
    assert "No cell [9] has led to this state" in kernel.attempt("%undo --to 9").error
    assert "`%undo 2` (2 back), or `%undo --to 2`" in kernel.attempt("%restore 2").error


def test_with_no_snapshot_undo_offers_a_replay_and_runs_it_only_when_asked(kernel):
    cells = [
        "log = []\n%snapshot base",
        "log.append(2)",
        "%snapshots",
        "log.append(4); 1 / 0",
        "log.append(5)",
    ]
    for request in [kernel.send(cell, stop_on_error=False) for cell in (*cells, "log = None")]:
        kernel.wait(request)
    offer = kernel.attempt("%undo --to 6").error
    assert "`%undo --to 6 --replay` goes back to after cell [1] and runs [2] to [5] again" in offer
    assert "side effects" in offer and kernel.value("log") is None

    assert "Ran [2] to [5] again." in kernel.run("%undo --to 6 --replay").shown
    after = kernel.run("print(log)")
    assert (after.stdout, after.reply["execution_count"]) == ("[2, 4, 5]\n", 6)
    kernel.run("%redo")
    assert kernel.value("log") is None


def test_a_replay_that_fails_changes_nothing_and_stops_the_cells_behind_it(kernel):
    kernel.run("%snapshot base")
    kernel.run("assert get_ipython().kernel._allow_stdin", allow_stdin=True)
    kernel.run("x = 1"), kernel.run("x = 2")
    undo, behind = kernel.send("%undo --replay"), kernel.send("x = 3")
    assert "stopped short ([2] raised" in kernel.wait(undo).error and kernel.wait(behind).status == "aborted"
    assert kernel.value("x") == 2


def test_a_replay_names_the_cells_that_may_differ(kernel):
    cells = (
        "import os",
        "same = [1]",
        "drawn = os.urandom(8)",
        "print(os.urandom(8))",
        "print(same)",
        "late = 1",
    )
    for cell in cells:
        kernel.run(cell)
    shown = kernel.run("%undo --replay").shown
    assert shown.endswith("May differ from the first time: [3] (drawn), [4] (its output).")
    assert [step["count"] for step in panel(kernel, "watch")["steps"] if step["differs"]] == [3, 4]


def test_an_offer_keeps_its_target_when_a_cell_comes_between(kernel):
    for cell in ("x = 'good'", "x = 'mistake'", "x += '!'"):
        kernel.run(cell)
    (offered,) = re.findall("`(%undo.*?)`", kernel.attempt("%undo 2").error)
    assert kernel.attempt("%recover absent").error
    kernel.run(offered)
    assert kernel.value("x") == "good"


@pytest.fixture
def default(launch):
    return launch(autosnapshot=Settings().autosnapshot)


def test_undo_keeps_what_a_thread_did_between_cells(default):
    default.run("import threading\nlabels, go = [], threading.Event()")
    default.run("(worker := threading.Thread(target=lambda: go.wait() and labels.append('late'))).start()")
    while len(snapshots(default)) < 3:  # that of the pause
        time.sleep(0.1)
    assert default.value("go.set(), worker.join(), labels")[2] == ["late"]
    default.run("labels = None")
    default.run("%undo")
    assert default.value("labels") == ["late"]


def on_host(kernel):
    return set(np.load(kernel.cwd / "big.npy", mmap_mode="r")[:: 1 << 20].tolist())


def overwrite_a_large_file(kernel):
    save = "import numpy as np\nnp.save('big.npy', np.full(300 << 20, {}, np.uint8))"
    for cell in (save.format(1), "%snapshot", save.format(2)):
        kernel.run(cell, timeout=600)
    assert on_host(kernel) == {2}


@pytest.mark.full
@pytest.mark.parametrize("undo", ["%undo", "pass\n%undo"], ids=["alone", "from the guest"])
def test_undo_and_redo_of_a_large_file_are_whole(default, undo):
    overwrite_a_large_file(default)
    assert "Went back" in default.run(undo, timeout=600).shown and on_host(default) == {1}
    default.run("%redo", timeout=600)
    assert on_host(default) == {2}


@pytest.mark.full
def test_the_next_relay_finishes_an_undo_that_a_kill_cut_short(default):
    overwrite_a_large_file(default)
    (own,) = (machines := default.home.path / "machines").glob(f"{default.machine()}/restart-*")
    default.send("%undo")
    while not any(b'"files_due": true' in read(note) for note in machines.glob(f"*/{own.name}")):
        assert not default.client.shell_channel.msg_ready()
        time.sleep(0.01)
    os.kill(default.pid, signal.SIGKILL)
    assert on_host(default) == {2}
    default.restart(now=True)
    assert default.value("int(__import__('numpy').load('big.npy', mmap_mode='r')[-1])") == 1
    assert on_host(default) == {1}


def read(path):
    with contextlib.suppress(FileNotFoundError):
        return path.read_bytes()
    return b""


@pytest.mark.parametrize("mode", ["auto", "off"])
def test_an_interrupt_in_a_cells_first_moments_ends_it(launch, mode):
    kernel = launch(autosnapshot=mode)
    kernel.run("import time")
    for delay in range(0, 120, 10):
        request, behind = kernel.send("time.sleep(600)"), kernel.send("1")
        kernel.until(lambda m: m["parent_header"].get("msg_id") == request)  # noqa: B023
        time.sleep(delay / 1000)
        kernel.manager.interrupt_kernel()
        run = kernel.wait(request, 20)
        assert run.reply["ename"] == "KeyboardInterrupt" and "reply" not in run.error, delay
        kernel.wait(behind)
    assert kernel.run("print(1)").stdout == "1\n"


def test_a_snapshot_is_left_out_only_for_what_it_would_cost(tmp_path, template, monkeypatch):
    async def check():
        with Store(Home(), lazy=True) as store:
            given = load(tmp_path, arguments={"memory": "2G", "vcpus": 1, "workspace": "none"})
            session = Session(Runtime(store, given, tmp_path), Magics(), scope=str(tmp_path))
            try:
                await session.start()
                monkeypatch.setattr(Machine, "_saving_rate", 100 << 20)
                await session.default.run("data = bytearray(b'ab') * (150 << 20)")
                assert [await session.machine.snapshot_takes_over(seconds) for seconds in (2, 9)] == [
                    True,
                    False,
                ]
                await session.default.run("del data")
                assert not await session.machine.snapshot_takes_over(2)
            finally:
                await session.shutdown()

    asyncio.run(check())


def test_names_are_completed_and_help_is_at_hand(kernel):
    kernel.run("%snapshot loaded")
    assert kernel.wait(kernel.client.complete("%restore lo")).reply["matches"] == ["loaded"]
    assert "did you mean `loaded`?" in kernel.attempt("%restore laoded").error
    assert "%zeish" in kernel.wait(kernel.client.kernel_info()).reply["banner"]
    every = "item for kind in get_ipython().magics_manager.magics.values() for item in kind.items()"
    ours = f"[name for name, magic in ({every}) if 'zeish' in str(getattr(magic, '__module__', ''))]"
    shown = kernel.run("%zeish").shown
    assert [name for name in kernel.value(ours) if f"%{name}" not in shown] == ["zeish"]


def test_a_copy_of_a_notebook_is_pointed_to_the_originals_snapshots(launch, tmp_path):
    for name in ("first.ipynb", "copy.ipynb"):
        (tmp_path / name).write_text("{}")
    launch(tmp_path, "first.ipynb").run("%snapshot only-in-first")
    run = launch(tmp_path, "copy.ipynb").attempt("%restore only-in-first")
    assert f"zeish snapshots mv {tmp_path}/first.ipynb {tmp_path}/copy.ipynb" in run.stderr
    assert "first.ipynb" not in run.error, "the guest has been told of another notebook"


def test_undo_returns_from_a_restore_and_from_a_reset(kernel):
    kernel.run("import os\nx = 'saved'\n%snapshot a")
    kernel.run("x = 'never saved'\nopen('/root/mine', 'w').close()")
    for leave, check in (("%restore a", "x == 'saved'"), ("%vm reset", "'x' not in dir()")):
        kernel.run(leave)
        assert kernel.value(f"{check}, __import__('os').path.exists('/root/mine')") == (True, False)
        kernel.run("%undo")
        assert kernel.value("x, os.path.exists('/root/mine')") == ("never saved", True)


def test_automatic_snapshots_keep_to_their_count(launch):
    kernel = launch(autosnapshot_count=3)
    kernel.run("%snapshot named")
    assert "every" in kernel.run("%autosnapshot every").shown
    for n in range(6):
        kernel.run(f"x = {n}")
    kernel.stop()
    assert [(entry.names, entry.node.manifest.moment.code) for entry in snapshots(kernel)] == [
        (["named"], ""),
        *(([], code) for code in ("", "x = 4", "x = 5")),
    ]
