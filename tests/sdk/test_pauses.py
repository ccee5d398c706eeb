"""What a pause has saved stays until the next pause or the kill, and wakes in one place at a time."""

import errno
import os
import subprocess
import sys
import uuid

import pytest
from server.running import until

from zeish_kernel import (
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxNotRunningException,
    SandboxQuery,
    WentBackWarning,
)
from zeish_kernel.store import names
from zeish_kernel.store.store import Store

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("error::zeish_kernel.WentBackWarning")]

WAKE = """
import sys
from zeish_kernel import Sandbox
print(Sandbox.connect(sys.argv[1]).run_code("x += 1; x").text, flush=True)
input()
"""


@pytest.fixture
def scope(template):
    return f"test-{uuid.uuid4().hex}"


def kept(home, scope):
    """The ids of the scope's snapshots."""
    with Store(home) as store:
        return [entry.node.id for entry in names.entries(store, scope)]


def test_after_its_program_is_killed_it_goes_back_and_says_so(home, scope):
    mark = {"test": scope}
    with Sandbox.create(timeout=0, metadata=mark, snapshot_scope=scope) as box:
        box.run_code("x = 1")
        box.pause()
        argv = [sys.executable, "-W", "ignore", "-c", WAKE, box.sandbox_id]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
            try:
                assert program.stdout.readline() == b"2\n"
                with pytest.raises(SandboxNotFoundException, match="running in another program"):
                    box.connect()
                assert not box.kill() and not list(Sandbox.list(SandboxQuery(mark)))
            finally:
                program.kill()
        (listed,) = until(lambda: list(Sandbox.list(SandboxQuery(mark))))
        assert listed.state == "paused" and listed.went_back_to
        with pytest.warns(WentBackWarning, match="went back to its pause"):
            box.connect()
        first = box.run_code("x")
        assert first.text == "1" and "what it did after that is lost" in "".join(first.logs.stderr)

        before = kept(home, scope)
        box.run_code("x = 3")
        box.pause()
        assert len(kept(home, scope)) == len(before) == 1 and kept(home, scope) != before
        later = box.connect().run_code("x")
        assert (later.text, later.logs.stderr, box.get_info().went_back_to) == ("3", [], None)
    assert not kept(home, scope) and not list(Sandbox.list(SandboxQuery(mark)))


def test_after_its_machine_dies_it_goes_back_and_its_timeout_ends_it_for_good(where, home):
    with Sandbox.create(timeout=0) as box:
        box.run_code("x = 1")
        box.pause()
        box.connect().run_code("x = 2; open('/proc/sysrq-trigger', 'wb', 0).write(b'c')")
        with pytest.raises(SandboxNotRunningException, match="goes back to its last pause"):
            box.run_code("x")
        with pytest.warns(WentBackWarning):
            box.connect()
        assert box.run_code("x").text == "1" and box.get_info().went_back_to
        box.set_timeout(0.1)
        until(lambda: not list(home.path.glob(f"paused/*/{box.sandbox_id}.json")))
        with pytest.raises(SandboxNotFoundException, match="`timeout`"):
            box.connect()


def test_a_pause_is_on_the_disk_when_it_returns_and_a_failed_one_changes_nothing(home, scope, monkeypatch):
    synced, failing = [], []

    def fsync(fd, real=os.fsync):
        status = os.fstat(fd)
        if status.st_ino in failing:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        real(fd)
        synced.append(status.st_ino)

    def sync(store, real=Store.sync):
        published = [entry.node.id for entry in names.entries(store, scope)]
        real(store)
        synced.extend(published)

    with Sandbox.create(timeout=0, snapshot_scope=scope) as box:
        record = home.path / "paused" / "sandbox" / f"{box.sandbox_id}.json"
        box.run_code("x = 1")
        monkeypatch.setattr(os, "fsync", fsync)
        monkeypatch.setattr(Store, "sync", sync)
        box.pause()
        steps = iter(synced)  # each is looked for after the last
        assert all(
            step in steps for step in (*kept(home, scope), record.stat().st_ino, record.parent.stat().st_ino)
        )

        box.connect().run_code("x = 2")
        before = record.read_bytes(), kept(home, scope)
        failing.append(record.parent.stat().st_ino)
        with pytest.raises(SandboxException, match="can't be written to the disk"):
            box.pause()
        failing.clear()
        assert (record.read_bytes(), kept(home, scope)) == before and box.run_code("x").text == "2"


def test_a_damaged_record_is_named_and_breaks_no_listing(tmp_path, monkeypatch):
    monkeypatch.setenv("ZEISH_HOME", str(tmp_path))
    (folder := tmp_path / "paused" / "sandbox").mkdir(parents=True)
    for name, content in {"a0": b"", "a1": b"null", "a2": b'{"format": 1}', "a3": b"\xff"}.items():
        (folder / f"{name}.json").write_bytes(content)
        with pytest.raises(SandboxNotFoundException, match="is damaged"):
            Sandbox.connect(name)
    assert list(Sandbox.list()) == []
