"""A short seeded walk of writes, snapshots, restores, forks, removals and collections on real machines."""

import hashlib
import os
from random import Random

import pytest

from zeish_kernel.store import gc
from zeish_kernel.store.store import Store

pytestmark = pytest.mark.full

SIZE = 2 << 20
GUEST = f"""
import hashlib, os
memory = bytearray({SIZE})
disk = os.open('/root/model', os.O_RDWR | os.O_CREAT); os.ftruncate(disk, {SIZE})
def write(at, fill, length):
    memory[at : at + length] = bytes([fill]) * length
    os.pwrite(disk, bytes([fill]) * length, at)
def digests():
    os.fsync(disk); os.posix_fadvise(disk, 0, 0, os.POSIX_FADV_DONTNEED)
    return [hashlib.md5(data).hexdigest() for data in (memory, os.pread(disk, {SIZE}, 0))]
"""


def test_machines_match_a_plain_model(kernel):
    random, model, saved = Random(int(os.environ.get("ZEISH_TEST_SEED", 5))), bytearray(SIZE), {}
    kernel.run(GUEST)
    actions = ["snapshot"] * 3 + ["restore"] * 3 + ["fork", "remove", "gc", "gc"]
    random.shuffle(actions)
    for step, action in enumerate(["snapshot", "snapshot", *actions, "restore"]):
        at, fill, length = (
            random.randrange(SIZE // 2),
            random.choice([0, step + 1]),
            random.randrange(SIZE // 2),
        )
        kernel.run(f"write({at}, {fill}, {length})")
        model[at : at + length] = bytes([fill]) * length
        if action == "snapshot":
            kernel.run(f"%snapshot s{step}")
            saved[f"s{step}"] = bytes(model)
        elif action == "restore":
            kernel.run(f"%restore {(name := random.choice(list(saved)))}")
            model[:] = saved[name]
        elif action == "fork":
            kernel.run("%%fork\nseen = digests()\nwrite(0, 255, 99999)\nseen")
            assert kernel.value("forks[0].value") == [hashlib.md5(model).hexdigest()] * 2
        elif action == "remove":
            kernel.run(f"%snapshots rm {(name := min(saved))}")
            del saved[name]
        else:
            with Store(kernel.home) as store:
                gc.collect(store, thorough=True)
        assert kernel.value("digests()") == [hashlib.md5(model).hexdigest()] * 2, (step, action)
