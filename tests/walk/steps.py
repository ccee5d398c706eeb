"""The walk itself. After each step a machine's state is the model's, or there was an error and nothing changed."""

import re
import shutil
import time
from collections import Counter
from functools import partial
from random import Random

from walk import faults
from walk.model import Refused
from walk.notebook import BUDGET

ROUND = 200
"""Each round of so many steps holds every kind of step, in a shuffled order."""


class Walk:
    def __init__(self, store, notebooks, box, seed):
        self.store, self.notebooks, self.box, self.random = store, notebooks, box, Random(seed)
        self.users = [*notebooks, box]
        self.taken, self.refusals = Counter(), Counter()

    def run(self, count):
        deck = []
        for number in range(1, count + 1):
            deck = deck or self._deal(min(ROUND, count - number + 1))
            began, (label, step) = time.monotonic(), deck.pop()
            print(f"{number:5} {label}", end="", flush=True)
            step()
            self.taken[label.rpartition(" ")[2]] += 1
            print(f" ({time.monotonic() - began:.1f} s)", flush=True)
            if not deck:
                self._check_budgets()
        for user in self.users:
            user.check()
        faults.remove_unused_caches()
        checked = faults.zeish("check")
        assert checked.returncode == 0, checked.stdout

    def _check_budgets(self):
        """No kill or repair may leave anything behind that holds automatic snapshots for good."""
        query = "SELECT count(*) FROM refs WHERE kind = 'auto' GROUP BY scope"
        counts = [count for (count,) in self.store.db.connection.execute(query)]
        print(f"      automatic: {counts}, disk: {shutil.disk_usage(self.store.folder).used >> 20} MiB")
        assert max(counts, default=0) <= 2 * BUDGET  # those in use, and the newest, come on top of the budget

    def _deal(self, count):
        """The rare steps once each, then the ordinary ones as far as they fit."""
        random = self.random
        rare = [(fault.__name__, partial(self._under_fault, fault)) for fault in faults.FAULTS]
        rare += [("gc", self._collect), ("sandbox kill_vmm", partial(self._kill, self.box, "vmm"))]
        # Each of these costs a boot, so the shortest walks have only the first.
        for user, what in zip(
            random.sample(self.notebooks, 2), ("relay", "vmm")[: 1 + count // 40], strict=False
        ):
            rare.append((f"{user.name} kill_{what}", partial(self._kill, user, what)))
        every = [(user, action) for user in self.users for action in user.ACTIONS]
        kinds = {action: (user, action) for user, action in random.sample(every, len(every))}
        chosen = [*kinds.values(), *random.choices(every, k=count)]
        ordinary = [(f"{user.name} {action}", partial(self._act, user, action)) for user, action in chosen]
        deck = [*rare, *rare[:5] * (count // 100), *ordinary][:count]
        return random.sample(deck, len(deck))

    def _act(self, user, action):
        getattr(user, action)(self.random)
        user.check()

    def _collect(self):
        done = faults.zeish("gc")
        if done.returncode:
            raise Refused(done.stderr)

    def _kill(self, user, what):
        """Another process sweeps and collects before the restart."""
        user.kill(what)
        self._collect()
        user.revive()
        user.check()
        if user is not self.box and user.past:
            user.undo(self.random)
            user.check()

    def _under_fault(self, fault):
        random = self.random
        for user in self.users:
            user.settle()
        with fault(self.store, random):
            for user in random.sample(self.users, 2):
                action = random.choice(user.UNDER_FAULTS)
                print(f", {user.name} {action}", end="", flush=True)
                self._may_be_refused(fault, partial(getattr(user, action), random))
            self._may_be_refused(fault, self._collect)
        for user in self.users:
            user.recover()
            user.check()

    def _may_be_refused(self, fault, work):
        try:
            work()
        except Refused as refusal:
            print(f" [{str(refusal).strip()[:90]}]", end="", flush=True)
            assert fault is not faults.damaged_memory_files, "a cache's damage should cost nothing"
            assert "internal error" not in str(refusal)
            assert fault is not faults.full_disk or re.search("full|room|space", str(refusal))
            self.refusals[fault.__name__] += 1
