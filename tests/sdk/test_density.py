"""What the copies of one snapshot share."""

import contextlib
import os

import pytest
from server.running import until

from zeish_kernel import Sandbox
from zeish_kernel.base.sizes import private_memory
from zeish_kernel.machine import folders
from zeish_kernel.store import memory_files
from zeish_kernel.store.store import Store
from zeish_kernel.vmm import driver

GENERATORS = """
import numpy as np
generators = [np.random.default_rng(seed) for seed in (None, np.random.SeedSequence().spawn(1)[0], 1)]
"""


@contextlib.contextmanager
def started(home, start):
    """The sandbox, with its machine's folder and record."""
    before = dict(folders.running(home))
    with start() as box:
        ((name, record),) = (
            (name, one) for name, one in folders.running(home) if name not in before and one.role == "kernel"
        )
        yield box, folders.parent(home) / name, record


def test_a_clone_finds_its_generators_and_still_shares_the_other_objects(box, home):
    def clone():
        with started(home, lambda: box.fork()[0]) as (one, _, record):
            woken = private_memory(record.vmm_pid)
            return woken, one.run_code("print(*(each.random() for each in generators))").logs.stdout

    box.run_code(GENERATORS)
    small, first = clone()
    box.run_code("import gc; gc.disable(); rows = [[] for _ in range(1_500_000)]")  # 100 MiB
    large, second = clone()
    assert large - small < 40 << 20
    draws = ("".join(each).split() for each in (first, second))
    assert [one == other for one, other in zip(*draws, strict=True)] == [False, False, True]


@pytest.mark.full
def test_sandboxes_that_start_one_by_one_come_to_share_their_snapshots_memory_file(box, home):
    box.run_code("x = 1")
    snapshot = box.create_snapshot().snapshot_id
    with contextlib.ExitStack() as stack, Store(home) as store, store.pinned(snapshot) as node:
        file = memory_files.cached_path(store, node.memory)

        def start():
            return started(home, lambda: Sandbox.create(template=snapshot))

        for _ in range(4):  # those that have ended don't count
            with start():
                pass
        for _ in range(3):
            stack.enter_context(start())
        assert not file.exists()
        fourth, _, _ = stack.enter_context(start())
        until(file.exists)
        fifth, folder, _ = stack.enter_context(start())
        assert os.path.samefile(folder / folders.WORK / driver.MEMORY, file)
        assert [one.run_code("x").text for one in (fourth, fifth)] == ["1", "1"]
