import time

from zeish_kernel.base.deadlines import patience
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
        "`%undo --replay` goes back to the kernel's start and runs [1] to [3] again"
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


def test_after_run_all_undo_offers_a_replay_and_runs_it_only_when_asked(kernel):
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

    kernel.run("%undo --to 6 --replay")
    after = kernel.run("print(log)")
    assert (after.stdout, after.reply["execution_count"]) == ("[2, 4, 5]\n", 6)
    kernel.until(lambda m: "Ran [2] to [5] again." in str(m["content"].get("data")))
    kernel.run("%redo")
    assert kernel.value("log") is None


def test_a_replay_that_fails_says_so_and_stops_the_cells_behind_it(kernel):
    kernel.run("%snapshot base")
    kernel.run("assert get_ipython().kernel._allow_stdin", allow_stdin=True)
    kernel.run("x = 1"), kernel.run("x = 2")
    undo, behind = kernel.send("%undo --replay"), kernel.send("x = 3")
    assert (kernel.wait(undo).status, kernel.wait(behind).status) == ("ok", "aborted")
    after = kernel.run("print('x' in dir())")
    assert after.stdout == "False\n" and "stopped short: [2] raised" in after.stderr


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
        *(([], f"x = {n}") for n in (3, 4, 5)),
    ]
