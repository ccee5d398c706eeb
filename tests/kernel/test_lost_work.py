"""Damage, kills and the host's limits cost no work, and never give a wrong state."""

import os
import resource
import signal
import subprocess
import sys

import damage
import pytest
from own_home import copy_home

from zeish_kernel.base.deadlines import patience
from zeish_kernel.store import gc, memory_files, names
from zeish_kernel.store.store import Store

pytestmark = pytest.mark.full


@pytest.fixture(autouse=True)
def the_deadlines_that_users_get(monkeypatch):
    monkeypatch.delenv("ZEISH_PATIENCE", raising=False)


def zeish(home, *words):
    env = {**os.environ, "ZEISH_HOME": str(home.path)}
    return subprocess.run(
        [sys.executable, "-m", "zeish_kernel", *words], env=env, capture_output=True, text=True
    )


def named(store, kernel, name):
    return names.resolve(store, kernel.settings["snapshot_scope"], name)


def kill(kernel):
    os.kill(kernel.pid, signal.SIGKILL)
    kernel.manager.provisioner.process.wait(patience(60))


def test_a_restore_of_a_damaged_snapshot_fails_and_changes_nothing(kernel, home, tmp_path):
    kernel.run("x = 'base'\n%snapshot base")
    kernel.run("x = 'saved'\nopen('/root/x', 'w').write(x)\n%snapshot saved")
    kernel.run("%restore base")
    kernel.run("x = 'live'")
    with Store(home) as store:
        node = named(store, kernel, "saved")
        for kind in ("memory", "disk"):
            whole = (layer := damage.top_layer(store, node, kind)).read_bytes()
            for harm in (damage.flip, damage.cut, damage.remove):
                harm(layer)
                assert f"{layer.name} is" in kernel.attempt("%restore saved").error
                assert kernel.value("x") == "live"
            assert "is missing" in zeish(home, "export", node.id, tmp_path / "out.zeish").stderr
            layer.write_bytes(whole)
    kernel.run("%restore saved")
    assert kernel.value("x, open('/root/x').read()") == ("saved", "saved")


def test_damage_under_a_running_machine_is_told_and_is_not_saved(kernel, home):
    kernel.run("x = 'base'\n%snapshot base")
    kernel.run("x = 'saved'\n%snapshot saved")
    with Store(home) as store:
        node = named(store, kernel, "saved")
        damage.flip(layer := damage.top_layer(store, node, "memory"))
        assert "a snapshot of this machine would rest on it" in kernel.attempt("%snapshot doomed").error
        damage.flip(layer)
        memory_files.prepare(
            store, node
        )  # or the machine would map the template's file, which all tests share
        kernel.run("%restore saved")
        # The guest never reads this page.
        damage.flip(memory_files.cached_path(store, node.memory), 0xA0000)
    assert "memory was damaged while it ran" in kernel.attempt("x = 'lost'").error
    assert kernel.run("print(x)").stdout == "saved\n"
    assert "can't be saved" in kernel.attempt("%snapshot doomed").error
    kernel.run("%restore saved")
    kernel.run("data = b'x' * (64 << 20)\n%snapshot whole")
    kernel.run("%restore whole")
    with Store(home) as store:
        damage.flip(layer := damage.top_layer(store, named(store, kernel, "whole"), "memory"))
    try:
        assert "memory was damaged while it ran" in kernel.attempt("x = 'lost'").error
    finally:
        damage.flip(layer)


def test_a_restore_that_runs_out_of_descriptors_anywhere_changes_nothing(kernel):
    kernel.run("x = 'saved'\n%snapshot saved")
    kernel.run("x = 'live'")
    limits, refused = resource.prlimit(kernel.pid, resource.RLIMIT_NOFILE), 0
    for spare in range(60):
        kernel.machine()
        used = len(os.listdir(f"/proc/{kernel.pid}/fd"))
        resource.prlimit(kernel.pid, resource.RLIMIT_NOFILE, (used + spare, limits[1]))
        error = kernel.attempt("%restore saved").error
        resource.prlimit(kernel.pid, resource.RLIMIT_NOFILE, limits)
        if not error:
            break
        assert "internal error" not in error and kernel.value("x") == "live", error
        refused += 1
    assert refused > 3 and kernel.value("x") == "saved"


def test_a_killed_relay_keeps_its_disk_and_its_whole_history_through_a_sweep(launch, home):
    kernel = launch(autosnapshot="every")
    kernel.run("import os\nx = 'before the restart'\nopen('/root/first', 'w').write('one')")
    kernel.manager.update_env(env={"ZEISH_ENVS": "CHANGED=1"})  # so that the restart takes a new relay
    relay = kernel.pid
    kernel.restart()
    assert kernel.pid != relay
    kernel.run("import os\nx = 'second'")
    kernel.run("x = 'last'\nopen('/root/last', 'w').write('two')\nos.sync()")
    (record,) = kernel.machines().values()
    kill(kernel)
    with Store(home) as store:
        gc.collect(store)
        launch().run("pass")
        assert zeish(home, "gc").returncode == 0
        assert not store.db.connection.execute("SELECT 1 FROM nodes WHERE id = ?", (record.origin,))

    kernel.restart(now=True)
    run = kernel.run("%vm")
    assert "had been killed" in run.stderr
    assert kernel.value("open('/root/first').read(), open('/root/last').read()") == ("one", "two")
    for x in ("last", "second"):
        kernel.run("%undo")
        assert kernel.value("x") == x
    kernel.run("%undo 2")
    assert kernel.value("x") == "before the restart"


def test_the_budget_spares_the_snapshot_that_undo_went_to(launch):
    kernel = launch(autosnapshot="every", autosnapshot_count=4)
    for n in range(3):
        kernel.run(f"x = {n}")
    kernel.run("%undo 2")
    kernel.run("%snapshots")
    kernel.run("x = 'next'")
    kernel.run("%undo")
    assert kernel.value("x") == 0


def test_a_home_with_a_lost_database_and_a_damaged_template_and_image(launch, home, template, tmp_path):
    own = copy_home(home, template.id, tmp_path / "home")
    kernel = launch(env={"ZEISH_HOME": str(own.path)})
    kernel.run("x = 'saved'\n%snapshot saved")
    kernel.run("x = 'live'")
    with Store(own) as store:
        store.sync()
        layer = damage.top_layer(store, template, "memory")
    os.truncate(own.path / "store/store.db", 0)

    assert "zeish check --repair" in kernel.attempt("%snapshot live").error
    assert "zeish check --repair" in zeish(own, "gc").stderr
    repaired = zeish(own, "check", "--repair")
    assert repaired.returncode == 0 and "Rebuilt the database" in repaired.stdout, repaired
    kernel.run("%snapshot live")
    assert zeish(own, "gc").returncode == 0
    for name in ("saved", "live"):
        kernel.run(f"%restore {name}")
        assert kernel.value("x") == name

    (image,) = (own.path / "images/files").glob("*.squashfs")
    damage.flip(image)
    assert "is damaged" in kernel.attempt("%restore saved").error
    checked = zeish(own, "check")
    assert (
        checked.returncode == 1 and "saved of test-" in checked.stdout and "for its image" in checked.stdout
    )
    damage.flip(image)

    damage.flip(layer)
    assert "is damaged" in kernel.attempt("%restore saved").error
    assert "for its memory" in zeish(own, "check").stdout
    damage.flip(layer)

    (vmlinux,) = own.path.glob("linux/*/vmlinux")
    damage.flip(vmlinux)
    assert "vmlinux is damaged" in zeish(own, "snapshots", "files", "saved", tmp_path / "out").stderr
    assert "Moved the damaged Linux" in zeish(own, "check", "--repair").stdout
