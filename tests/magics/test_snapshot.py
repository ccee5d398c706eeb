"""%snapshot, %restore and %snapshots as a user meets them."""

import time

import psutil
import pytest

IN_A_THREAD = "import concurrent.futures as f\nf.ThreadPoolExecutor().submit"
MISTAKES = {
    "%restore nope": "There is no snapshot 'nope': the newest here are good",
    "%restore": "write %restore NAME",
    "%restore None": "--keep",
    "%restore good~x": "`good~1`",
    "%snapshot ../up": "can't name a snapshot",
    "%snapshot --name x": "write %snapshot [NAME] [-m TEXT]",
    "%snapshot a -m 'open": "No closing quotation",
    "%snapshots rm nope": "no snapshot 'nope'",
    "%snapshots ls all": "write %snapshots",
    "%undo two": "number of cells",
    "%redo": "nothing to redo",
    "%autosnapshot often": "use auto, idle, every or off",
    "%vm restart": "%vm reset",
    "%%fork --job 2\nx = 0": "no option --job",
    "%%fork n in 5\nx = 0": "gives no items",
    "%%fork n in missing\nx = 0": "NameError",
    "%%fork --from nope\nx = 0": "no snapshot 'nope'",
    "%%fork --from good n in [(i for i in [])]\nx = 0": "must be pickled",
    "%%fork --on mars\nx = 0": "'mars'",
    "x = 0\n%restore good\nx = 2": "move that to the next cell",
    "x = 0\nif x:\n    %undo\nx = 2": "move that to the next cell",
    f"{IN_A_THREAD}(get_ipython().run_line_magic, 'snapshot', '').result()": "main thread",
}


def test_each_mistake_gets_a_clear_message_and_changes_nothing(kernel):
    kernel.run("%snapshot good")
    kernel.run("x = 1")
    for cell, message in MISTAKES.items():
        assert message in (kernel.attempt(cell).error or "no error"), cell
    assert kernel.value("x") == 1 and kernel.machine()


def test_a_failed_cell_aborts_the_ones_queued_behind_it(kernel):
    requests = [kernel.send(cell) for cell in ("x = 1", "%restore nope", "x = 2")]
    assert [kernel.wait(request).status for request in requests] == ["ok", "error", "aborted"]
    requests = [kernel.send("1 / 0", stop_on_error=False), kernel.send("x += 10")]
    assert [kernel.wait(request).status for request in requests] == ["error", "ok"]
    assert kernel.value("x") == 11


def test_names_expand_move_and_show_in_the_tree(kernel):
    kernel.run("for n in range(2):\n    %snapshot step{n}\nprint('the rest ran')")
    kernel.run("x = 'old'\n%snapshot clean")
    kernel.run("x = 'new'\n%snapshot clean -m '<b>tidy</b> data'")
    assert not kernel.run("%restore step0").stdout
    assert kernel.value("n") == 0
    kernel.run("%restore clean~1")
    assert kernel.value("x") == "old"
    (shown,) = kernel.run("%snapshots").of("display_data")
    text, html = shown["data"]["text/plain"], shown["data"]["text/html"]
    assert "clean~1 ← you are here" in text and "[2] x = 'old'" in text and "├─" in text and "MiB" in text
    assert "&lt;b&gt;tidy" in html and "<b>tidy" not in html
    kernel.run("%snapshots rm step0")
    assert "step0" not in kernel.run("%snapshots").shown
    assert "snap-1" in kernel.run("%snapshot").shown


def test_tomorrows_kernel_goes_on_under_new_settings(launch, tmp_path):
    (tmp_path / "Untitled.ipynb").write_text("{}")
    today = launch(cwd=tmp_path, notebook="Untitled.ipynb", envs="TOKEN,GONE=1", env={"TOKEN": "monday"})
    today.run("import os\nloaded = [1, 2]\n%snapshot loaded")
    assert today.value("os.environ['TOKEN'], __session__") == ("monday", str(tmp_path / "Untitled.ipynb"))
    today.stop()

    (tmp_path / "Untitled.ipynb").rename(tmp_path / "study.ipynb")
    (tmp_path / "Untitled.ipynb").write_text("{}")
    assert (
        "There is no snapshot"
        in launch(cwd=tmp_path, notebook="Untitled.ipynb").attempt("%restore loaded").error
    )
    tomorrow = launch(cwd=tmp_path, notebook="study.ipynb", envs="TOKEN", env={"TOKEN": "tuesday"})
    tomorrow.run("%restore loaded")
    assert tomorrow.value("loaded, os.environ['TOKEN'], 'GONE' in os.environ") == ([1, 2], "tuesday", False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"memory": "lots"}, "In ZEISH_MEMORY, `memory` can't be 'lots'"),
        ({"image": "absent"}, "no image named"),
    ],
)
def test_a_kernel_that_cannot_start_says_why_in_the_cell(launch, settings, message):
    assert message in launch(**settings).attempt("1").error


def test_the_host_refuses_magics_that_are_off(launch):
    assert "Magics are off" in launch(magics=False).attempt("%snapshot a").error


def test_the_cells_that_the_host_serves_have_numbers_of_their_own(kernel):
    counts = [kernel.run(cell).reply["execution_count"] for cell in ("x = 1", "%snapshot", "%snapshots", "x")]
    assert counts == [1, 2, 3, 4] and kernel.value("In[4], Out[4]") == ("x", 1)


def test_a_restored_machine_remembers_its_last_real_error(kernel):
    kernel.attempt("1 / 0")
    kernel.run("import sys\n%snapshot a")
    kernel.run("%restore a")
    assert kernel.value("type(sys.last_value).__name__") == "ZeroDivisionError"


def test_an_interrupt_lets_a_snapshot_finish_and_stops_the_cells_behind_it(kernel):
    kernel.run("data = bytearray(b'ab') * (256 << 20)")
    requests = [kernel.send(cell) for cell in ("%snapshot big", "del data")]
    relay, deadline = psutil.Process(kernel.pid), time.monotonic() + 120
    while not any("/store/owners/" in file.path and file.mode == "w" for file in relay.open_files()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    kernel.manager.interrupt_kernel()
    runs = [kernel.wait(request) for request in requests]
    assert [run.status for run in runs] == ["ok", "aborted"] and "Saved big" in runs[0].shown
