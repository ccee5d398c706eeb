"""A sandbox in this process, and the model of its state."""

import ast
import os
import signal
import time

from walk.model import EMPTY, KILL_PYTHON, READ, Refused, State
from zeish_kernel import Sandbox
from zeish_kernel.base.deadlines import patience
from zeish_kernel.errors import ZeishError
from zeish_kernel.machine import folders

_MAX_SNAPSHOTS = 6


def _state(box):
    execution = box.run_code(f"print({READ})", timeout=patience(120))
    assert not execution.error, execution.error
    return State(*ast.literal_eval("".join(execution.logs.stdout)))


def _refusable(call, *args):
    try:
        return call(*args)
    except ZeishError as error:
        raise Refused(f"{type(error).__name__}: {error}") from error


class Box:
    ACTIONS = (
        *["set_variable", "write_file", "snapshot", "restore", "pause"] * 2,
        "fork",
        "restart",
        "kill_python",
    )
    UNDER_FAULTS = ("snapshot", "restore", "pause", "fork")
    name = "sandbox"

    def __init__(self, home):
        self.home, self.box = home, Sandbox.create(timeout=0)
        self.state, self.snapshots, self._paused = EMPTY, {}, False
        self.snapshot(None)

    def close(self):
        self.box.kill()

    def check(self):
        assert _state(self.box) == self.state

    def settle(self):
        pass

    def recover(self):
        if self._paused:
            self.box, self._paused = Sandbox.connect(self.box.sandbox_id, timeout=0), False
        elif not self.box.is_running():
            self._go_to(next(reversed(self.snapshots)))

    def _cell(self, code, after):
        assert not self.box.run_code(code, timeout=patience(120)).error
        self.state = after

    def set_variable(self, random):
        self._cell(*self.state.change(random, files=False))

    def write_file(self, random):
        self._cell(*self.state.change(random, files=True))

    def snapshot(self, random):
        self.snapshots[_refusable(self.box.create_snapshot).snapshot_id] = self.state
        if len(self.snapshots) > _MAX_SNAPSHOTS:
            del self.snapshots[oldest := next(iter(self.snapshots))]
            _refusable(Sandbox.delete_snapshot, oldest)

    def _go_to(self, id):
        _refusable(self.box.restore, id)
        self.state = self.snapshots[id]

    def restore(self, random):
        self._go_to(random.choice(list(self.snapshots)))

    def pause(self, random):
        _refusable(self.box.pause)
        self._paused = True
        _refusable(self.recover)

    def fork(self, random):
        (clone,) = _refusable(self.box.fork)
        with clone:
            assert _state(clone) == self.state
            clone.run_code(self.state.change(random, files=False)[0])

    def restart(self, random):
        self.box.restart_code_context("default")
        self.state = self.state.without_variables()

    def kill_python(self, random):
        assert self.box.run_code(KILL_PYTHON).error.name == "KernelExited"
        self.state = self.state.without_variables()

    def kill(self, what):
        for _, record in folders.running(self.home):
            if record.pid == os.getpid():
                os.kill(record.vmm_pid, signal.SIGKILL)
        deadline = time.monotonic() + patience(30)
        while self.box.is_running():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    revive = recover
