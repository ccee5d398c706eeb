"""The store after a SIGKILL or a power cut."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random

import pytest
from store_model import ModelMachine, content_of

from zeish_kernel.errors import SnapshotError
from zeish_kernel.store import names
from zeish_kernel.store import store as store_module
from zeish_kernel.store.records import Ref
from zeish_kernel.store.store import Store

HERE = Path(__file__).parent


@pytest.mark.full
@pytest.mark.parametrize("operation", ["snapshot", "restore", "remove", "gc"])
def test_a_sigkill_at_any_step_harms_no_snapshot(operation):
    path = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}
    # In memory, since thousands of fsyncs would prove nothing more about a SIGKILL.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        argv = [sys.executable, "-P", HERE / "killed.py", folder, operation]
        done = subprocess.run(argv, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 20


def test_a_power_cut_costs_only_what_was_not_yet_on_disk(store, monkeypatch):
    machine, random = ModelMachine(store), Random(0)
    machine.write(random)
    machine.snapshot(Ref("scope", "name", "work"))
    safe = machine.content
    store.sync()
    machine.write(random)
    unsynced = machine.snapshot(Ref("scope", "name", "work"))
    torn = store.files / store.layers(unsynced.memory)[-1].file
    torn.chmod(0o600)
    torn.write_bytes(b"")

    monkeypatch.setattr(store_module, "boot_id", lambda: "the next boot")
    with Store(store.home) as rebooted:
        assert [entry.names for entry in names.entries(rebooted, "scope")] == [["work"]]
        assert content_of(rebooted, names.resolve(rebooted, "scope", "work")) == safe


def test_a_store_of_a_later_format_is_refused(store):
    store.db.connection.execute("PRAGMA user_version = 99")
    with pytest.raises(SnapshotError, match="format 99: upgrade"):
        Store(store.home)


def test_the_store_is_private_to_its_user(store):
    ModelMachine(store).snapshot(Ref("scope", "name", "a"))
    private = [store.home.path, store.folder, store.files, store.folder / "store.db", *store.files.iterdir()]
    assert [path.stat().st_mode & 0o077 for path in private] == [0] * len(private)
