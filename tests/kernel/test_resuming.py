"""A notebook's next kernel continues where its last one ended."""

import os
import signal
import uuid

import pytest
from provisioner.client_messages import panel
from server.running import until

from zeish_kernel.store import endings, names
from zeish_kernel.store.store import Store


@pytest.fixture
def notebook(launch):
    """Starts one notebook's kernels."""
    scope = f"test-{uuid.uuid4().hex}"
    return lambda **given: launch(
        **{"snapshot_scope": scope, "resume": "ask", "autosnapshot": "auto", **given}
    )


def rows(kernel):
    return panel(kernel, "watch")["steps"]


def sql(kernel, query, *values):
    with Store(kernel.home) as store, store.db.transaction() as db:
        return db.execute(query, values)


def test_the_next_kernel_is_offered_the_variables_processes_and_undo_history(notebook):
    first = notebook()
    first.run("import subprocess; child = subprocess.Popen(['sleep', '1000'], start_new_session=True); x = 1")
    first.run("log = open('log.txt', 'a'); log.write('once'); x = 2")
    first.run("x = 'a mistake'")
    first.run("%undo")
    first.stop()
    assert (first.cwd / "log.txt").read_text() == "once"

    second = notebook()
    assert [(row["label"][-9:], row["left_off"] > 0) for row in rows(second)] == [
        ("", False),
        ("e); x = 1", False),
        ("'); x = 2", True),
        (" mistake'", False),
        ("", False),
    ]
    offer = second.run("y = 'x' in dir(); open('today.txt', 'w').close()").shown
    assert "%resume continues" in offer and "after [2] log = open" in offer and second.value("y") is False
    assert "Continued from" in second.run("%resume").shown
    assert second.value("x, child.poll(), 'y' in dir()") == (2, None, False)
    assert second.run("log.close()").reply["execution_count"] == 3
    assert [(second.cwd / name).read_text() for name in ("log.txt", "today.txt")] == ["once", ""]
    second.run("%undo 2")
    assert second.value("x") == 1


@pytest.mark.full
def test_after_a_kill_the_last_automatic_snapshot_serves_and_later_files_stay(notebook):
    first = notebook()
    first.run("x = 1")
    first.send("import time; x = 2; open('checkpoint.txt', 'w').write('hours'); time.sleep(1000)")
    until(lambda: (first.cwd / "checkpoint.txt").exists())
    os.kill(first.pid, signal.SIGKILL)
    second = notebook()
    assert "the later cells must run again" in second.run("%resume").shown
    assert second.value("x, open('checkpoint.txt').read()") == (1, "hours")
    assert (second.cwd / "checkpoint.txt").read_text() == "hours"


@pytest.mark.full
def test_a_sigterm_in_mid_cell_saves_it_and_a_glance_or_a_batch_run_takes_nothing(notebook):
    first = notebook(autosnapshot="off")
    request = first.send("import time; x = 'so far'; print('on', flush=True); time.sleep(1000)")
    first.until_printed(request, "on")
    other = notebook()
    assert "No earlier kernel" in other.attempt("%resume").error
    other.stop()
    os.kill(first.pid, signal.SIGTERM)
    until(lambda: not first.manager.is_alive())

    batch = notebook(resume="always")
    assert batch.run("print('x' in dir())", allow_stdin=False).stdout == "False\n"
    batch.stop()
    assert "set `resume`" in notebook(resume="never").attempt("%resume").error
    always = notebook(resume="always")
    run = always.run("print(x)")
    assert run.stdout == "so far\n" and "Continued from" in run.stderr
    always.restart()
    assert always.run("print('x' in dir())").stdout == "False\n"


@pytest.mark.full
def test_what_cannot_be_had_is_said_and_the_rest_is_given(notebook):
    first = notebook()
    first.run("x = 1; open('/root/installed', 'w').close()\n%snapshot early")
    first.run("x = 2")
    first.stop()
    scope = first.settings["snapshot_scope"]
    ending = "(SELECT node FROM refs WHERE scope = ? AND kind = 'ended')"
    sql(first, f"UPDATE states SET state = x'00' WHERE node = {ending}", scope)

    second = notebook()
    assert "but not its variables" in second.run("%resume").shown
    assert second.value("'x' in dir(), __import__('os').path.exists('/root/installed')") == (False, True)
    os.kill(second.pid, signal.SIGKILL)

    sql(first, "DELETE FROM refs WHERE scope = ? AND kind != 'name'", scope)
    third = notebook(autosnapshot="off")
    assert "the later cells must run again" in third.run("%resume").shown and third.value("x") == 1
    os.kill(third.pid, signal.SIGKILL)

    with Store(first.home) as store:
        names.drop_scope(store, scope)
        assert endings.last(store, scope, "")
    assert "no longer kept" in notebook().attempt("%resume").error
