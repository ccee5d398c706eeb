"""A notebook's kernel, and the model of its state and its undo history."""

import os
import signal
import time
from dataclasses import dataclass, field

from notebook_kernel import NotebookKernel

from walk.model import EMPTY, KILL_PYTHON, READ, Refused, State
from zeish_kernel.base.deadlines import patience

BUDGET = 12
_MAX_NAMES = 12


@dataclass
class Place:
    """A state in the history."""

    state: State
    snapshot: object = None
    """Its name, or the number of its automatic snapshot, if it was given one."""
    doubtful: bool = False
    """Whether a kill or a fault may have kept that from being saved."""
    step: object = field(default_factory=object)
    """What led to it. A restore shares it with the place that was saved."""


class Notebook:
    ACTIONS = (
        *["set_variable", "write_file"] * 6,
        *["snapshot", "restore", "undo"] * 3,
        *["run_all", "work_between_cells"] * 2,
        *["redo", "redo", "remove", "fork", "restart", "kill_python"],
    )
    UNDER_FAULTS = ("set_variable", "snapshot", "restore", "restore", "undo", "fork")

    def __init__(self, name, folder, home, autosnapshot):
        (cwd := folder / name).mkdir()
        (cwd / f"{name}.ipynb").touch()
        settings = {"autosnapshot": autosnapshot, "autosnapshot_count": BUDGET}
        self.name, self.auto = name, autosnapshot == "auto"
        self.kernel = NotebookKernel(cwd, f"{name}.ipynb", {"ZEISH_HOME": str(home.path)}, settings, {})
        self.kernel.start()
        self.here, self.past, self.future, self.names = Place(EMPTY, "template"), [], [], {}
        self._automatic = self._named = 0
        self._being_saved = []

    def close(self):
        self.kernel.stop()

    def check(self):
        assert State(*self.kernel.value(READ)) == self.here.state
        self.kernel.heard.clear()

    def settle(self):
        """Wait until the state that a restore left has been saved."""
        self.kernel.attempt("%snapshots")
        self._being_saved.clear()

    def recover(self):
        """After a fault. It isn't known which automatic snapshots were taken, nor how much history was recorded."""
        if self._has_died():
            self.kernel.restart(now=True)
            self.here = Place(self.here.state.without_variables())
        self.check()
        self.past, self.future = [], []
        self.snapshot(None)

    def _has_died(self):
        try:
            self._run("%vm")
        except Refused:
            self.kernel.manager.provisioner.process.wait(patience(120))
            return True
        return False

    def _attempt(self, code):
        """A full tmpfs can end a machine at any moment, and its relay with it."""
        request, deadline = self.kernel.send(code), time.monotonic() + patience(120)
        while self.kernel.manager.is_alive():
            try:
                return self.kernel.wait(request, timeout=5)
            except TimeoutError:
                assert time.monotonic() < deadline, f"No reply to {code!r}"
        raise Refused("The relay has ended, which only a full disk excuses.")

    def _run(self, code):
        run = self._attempt(code)
        if run.stderr:
            print(f" <{run.stderr.strip()[:300]}>", end="", flush=True)
        if run.status != "ok":
            raise Refused(run.error)
        return run

    def _next_automatic(self):
        self._automatic += 1
        return self._automatic

    def _is_kept(self, place):
        if place.doubtful or not place.snapshot:
            return False
        if isinstance(place.snapshot, int):
            return place.snapshot > self._automatic - BUDGET // 2 + 2
        return place.snapshot in (*self.names, "template")

    def _step(self, place):
        self.past.append(self.here)
        self.here = place

    def _leave(self):
        left = Place(self.here.state, self._next_automatic(), step=self.here.step)
        self._being_saved.append(left)
        return left

    def _lose_variables(self):
        after = Place(self.here.state.without_variables())
        if self.here.snapshot:
            self._step(after)
        self.here = after

    def _ran(self, after):
        if self.auto:
            self.here = Place(self.here.state, self._next_automatic(), step=self.here.step)
        self._step(Place(after))

    def _cell(self, code, after):
        self._run(code)
        self._ran(after)

    def run_all(self, random):
        requests = []
        for _ in range(3):
            code, after = self.here.state.change(random, files=random.random() < 0.5)
            requests.append(self.kernel.send(code))
            self._ran(after)
        assert [self.kernel.wait(request).status for request in requests] == ["ok"] * 3

    def work_between_cells(self, random):
        """As a callback would. Only `auto` takes a snapshot of that by itself."""
        code, after = self.here.state.change(random, files=False)
        self.kernel.run(code, silent=True)
        self.here = Place(after, step=self.here.step)
        if not self.auto:
            self.snapshot(random)

    def _save_for_sure(self):
        """Whether a pause has been long enough for a snapshot isn't known."""
        if self.auto:
            self.snapshot(None)

    def set_variable(self, random):
        self._cell(*self.here.state.change(random, files=False))

    def write_file(self, random):
        self._cell(*self.here.state.change(random, files=True))

    def snapshot(self, random):
        self._named += 1
        self._run(f"%snapshot {(name := f's{self._named}')}")
        self.here = self.names[name] = Place(self.here.state, name, step=self.here.step)

    def restore(self, random):
        if not self.names:
            self.snapshot(random)
        self._run(f"%restore {(name := random.choice(list(self.names)))}")
        self.here = self._leave()
        self._step(self.names[name])

    def remove(self, random):
        while self.names:
            self._run(f"%snapshots rm {(name := random.choice(list(self.names)))}")
            del self.names[name]
            if len(self.names) <= _MAX_NAMES:
                return

    def _move(self, magic, target):
        """Returns whether it has moved. It must if the target's snapshot is sure to be kept."""
        try:
            self._run(magic)
        except Refused as refusal:
            if self._is_kept(target) or "SnapshotNotFound" not in str(refusal):
                raise
            return False
        return True

    def undo(self, random):
        if not self.past:
            self.restore(random)
        steps = min(random.choice([1, 1, 1, 2, 3]), len(self.past))
        if steps and self._move(f"%undo {steps}", self.past[-steps]):
            left = self._leave()
            self.here, *skipped = self.past[-steps:]
            del self.past[-steps:]
            self.future.append((left, skipped, self.here.step))

    def redo(self, random):
        if not self.future:
            self.undo(random)
        if self.future and self._move("%redo", self.future[-1][0]):
            left = self._leave()
            self.here, skipped, target = self.future.pop()
            self.past += [left, *(skipped if left.step is target else [])]

    def fork(self, random):
        change, _ = self.here.state.change(random, files=True)
        try:
            self._run(f"%%fork 2\nseen = {READ}\n{change}\nv_a = b'changed'\nseen")
        finally:
            self._ran(self.here.state)
        for error, seen in self.kernel.value("[(run.error and str(run.error), run.value) for run in forks]"):
            if error:
                raise Refused(error)
            assert State(*seen) == self.here.state

    def restart(self, random):
        self._save_for_sure()
        self.kernel.restart()
        self._lose_variables()

    def kill_python(self, random):
        assert "SIGKILL" in self.kernel.attempt(KILL_PYTHON).error
        self._ran(self.here.state.without_variables())

    def kill(self, what):
        """Leave it dead until `revive`."""
        self._save_for_sure()
        vmm = self.kernel.machines()[self.kernel.machine()].vmm_pid if what == "vmm" else None
        os.kill(vmm or self.kernel.pid, signal.SIGKILL)
        self.kernel.manager.provisioner.process.wait(patience(120))
        while self._being_saved:
            self._being_saved.pop().doubtful = True

    def revive(self):
        self.kernel.restart(now=True)
        self._lose_variables()
