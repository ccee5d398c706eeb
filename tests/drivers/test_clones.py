"""Clones, on whichever driver ZEISH_VMM names."""

import hashlib
import os

import pytest

from zeish_kernel.images import catalog

DRAW = "random.random(), numpy.random.rand().hex(), str(uuid.uuid4()), os.urandom(8)"


@pytest.mark.full
def test_copies_draw_different_numbers_unless_the_user_seeded(launch):
    one, other = launch(), launch()
    for kernel in (one, other):
        kernel.run("import os, random, uuid, numpy, numpy.random", timeout=300)
    one.run(f"%%fork 2\n{DRAW}")
    draws = [*one.value("[run.value for run in forks]"), one.value(DRAW), other.value(DRAW)]
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [4] * 4

    one.run("random.seed(1); numpy.random.seed(1)")
    one.run(f"%%fork item in 'ab'\n{DRAW}")
    draws = [*one.value("[run.value for run in forks]"), one.value(DRAW)]
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [1, 1, 3, 3]


WRITE_AND_REREAD = """%%fork 2
open('/root/same', 'w').write(f'clone {fork_index}' * 10_000)
open('/etc/passwd', 'a').write(f'#{fork_index}')
os.sync(); open('/proc/sys/vm/drop_caches', 'w').write('1')
open('/root/same').read() == f'clone {fork_index}' * 10_000, open('/etc/passwd').read()[-2:]
"""


def test_each_clone_has_its_own_disk(kernel, home, template):
    image = catalog.by_id(home, template.manifest.platform.image)
    before = os.stat(image.root)
    kernel.run("import os\nopen('/root/same', 'w').write('parent')")
    kernel.run(WRITE_AND_REREAD)
    assert kernel.value("[run.value for run in forks]") == [(True, "#0"), (True, "#1")]
    assert kernel.value("open('/root/same').read()") == "parent"
    assert os.stat(image.root).st_mtime_ns == before.st_mtime_ns
    with image.root.open("rb") as file:
        assert hashlib.file_digest(file, "sha256").hexdigest() == image.id


WRITER = """
import os, threading
written, writing = 0, True
def write():
    global written
    with open('/root/log', 'wb', buffering=0) as log:
        while writing:
            log.write(written.to_bytes(8) * 4096)
            written += 1
            if written % 16 == 0:
                os.fsync(log.fileno())
            if written % 512 == 0:
                threading.Event().wait(0.5)
def check():
    global writing
    writing = False
    writer.join(); os.sync(); open('/proc/sys/vm/drop_caches', 'w').write('1')
    with open('/root/log', 'rb') as log:
        return written, all(log.read(32768) == n.to_bytes(8) * 4096 for n in range(written)) and not log.read()
writer = threading.Thread(target=write); writer.start()
while written < 32:
    threading.Event().wait(0.01)
"""


@pytest.mark.full
def test_a_fork_during_heavy_writes_leaves_every_disk_whole(kernel):
    kernel.run(WRITER)
    kernel.run("%%fork 2\ncheck()", timeout=300)
    clones = kernel.value("[run.value for run in forks]")
    written, whole = kernel.value("check()")
    assert whole and [whole for _, whole in clones] == [True, True]
    assert written > min(count for count, _ in clones) >= 32


@pytest.mark.core
def test_a_kept_clone_can_be_continued(kernel):
    kernel.run(
        "%%fork --keep --into runs n in [2, 3]\nsquare = n * n\nopen('/root/n', 'w').write(str(n))\nsquare"
    )
    kernel.run("best = max(runs, key=lambda run: run.value)\n%restore {best.snapshot}")
    assert kernel.value("square, open('/root/n').read(), [run.value for run in runs]") == (9, "3", [4, 9])
