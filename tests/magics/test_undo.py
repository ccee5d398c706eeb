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
    assert "`%undo 4` has one" in kernel.attempt("%undo").error

    kernel.run("!rm -rf /usr/bin /usr/sbin /etc /home /root")
    assert kernel.value("os.path.exists('/usr/bin/ls')") is False
    kernel.run("%undo")
    assert "passwd" in kernel.run("!ls /etc").stdout and kernel.value("x") == 3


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
