"""A layer's large pieces may go past the page cache."""

import errno
import fcntl
import os
import time

import pytest

from zeish_kernel.store import bulk_writes, layer_files
from zeish_kernel.store.bulk_writes import LARGE
from zeish_kernel.store.chain import Chain
from zeish_kernel.store.pages import PAGE, PageWriter, zeros_apart


@pytest.mark.parametrize("direct", ["faster", "slower", "refused"])
def test_the_faster_way_is_taken_and_the_layer_is_the_same(tmp_path, monkeypatch, direct):
    write_at, ways, now = bulk_writes.write_at, [], [0.0]

    def timed(fd, data, offset):
        ways.append(is_direct := bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT))
        if is_direct and direct == "refused":
            raise OSError(errno.EINVAL, "unaligned")
        now[0] += 0.004 if not is_direct else 0.001 if direct == "faster" else 0.05
        write_at(fd, data, offset)

    monkeypatch.setattr(bulk_writes, "write_at", timed)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    buffer, written = zeros_apart(LARGE), []
    with PageWriter(path := tmp_path / "layer") as writer:
        for number in range(20):
            written += [os.urandom(LARGE), os.urandom(PAGE)]
            buffer[:] = written[-2]
            writer.add(number * 257, memoryview(buffer))
            writer.add(number * 257 + 256, written[-1])
        writer.finish()
    assert ways.count(True) > 15 if direct == "faster" else ways.count(True) == 1
    assert writer.checksum == layer_files.checksum(path, header_last=True)
    with Chain("memory", [path]) as chain:
        assert b"".join(map(chain.read, chain.runs())) == b"".join(written)


def test_a_cache_that_is_fast_again_is_no_longer_passed_by(tmp_path, monkeypatch):
    ways, now = [], [0.0]

    def timed(fd, data, offset):
        ways.append(is_direct := bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT))
        now[0] += 0.1 if is_direct else 0.01 if len(ways) == 1 else 0.0003

    monkeypatch.setattr(bulk_writes, "write_at", timed)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    with PageWriter(tmp_path / "layer") as writer, memoryview(zeros_apart(LARGE)) as piece:
        for number in range(200):
            writer.add(number * 256, piece)
    assert ways == [False, True] + [False] * 198
