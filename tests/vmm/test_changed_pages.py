"""Both ways to find a process's changed pages. A Python that maps a file stands in for a VMM here."""

import asyncio
import io
import os
import random
import re
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import tracing

from zeish_kernel.errors import GuestError, MachineError
from zeish_kernel.store import layer_files, overlay
from zeish_kernel.store.chain import Chain
from zeish_kernel.store.pages import PAGE, PageWriter
from zeish_kernel.vmm.pages import userfault
from zeish_kernel.vmm.pages.free_pages import PageRecords
from zeish_kernel.vmm.pages.memory import GuestMemory
from zeish_kernel.vmm.pages.private_pages import PrivatePages
from zeish_kernel.vmm.pages.release import Release
from zeish_kernel.vmm.pages.tracee import CLOSE, MMAP, Tracee, TracingFailed, on_a_thread
from zeish_kernel.vmm.pages.watch import PageWatch
from zeish_kernel.vmm.pages.written_pages import WrittenPages

PAGES = 16384
IN_THE_FILE = 6000
RECORDS_AT = 1024
CHILD = """
import mmap, os, sys
with open(sys.argv[1], "rb") as file:
    memory = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE)
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""


class Child:
    def __init__(self, folder):
        self.folder, self.file, self.layers = folder, folder / "memory", []
        with self.file.open("wb") as file:
            file.write(os.urandom(IN_THE_FILE * PAGE))
            file.truncate(PAGES * PAGE)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(
            [sys.executable, "-c", CHILD, self.file], cwd=folder.parent, bufsize=0, **pipes
        )
        self.run("pass")
        self.memory = GuestMemory(self.file, PAGES * PAGE, lambda: self.process.pid)

    def run(self, code):
        self.process.stdin.write(f"{code}\n".encode())
        assert self.process.stdout.readline() == b"\n"

    def fill(self, first, count, data=None):
        size = count * PAGE
        self.run(f"memory[{first * PAGE}:{first * PAGE + size}] = {data or 'os.urandom'}({size})")

    def capture(self, *, settle=True):
        """The numbers of the pages that were stored."""
        path = self.folder / os.urandom(8).hex()
        with PageWriter(path) as writer:
            self.pages.capture(writer)
            writer.finish()
        assert writer.checksum == layer_files.checksum(path, header_last=True)
        if settle:
            self.pages.settle()
            self.layers.append(path)
        with Chain("memory", [path]) as chain:
            return chain.blocks().tolist()

    def is_saved(self):
        flat, live = self.folder / "flat", self.folder / "live"
        flat.write_bytes(self.file.read_bytes())
        with flat.open("r+b") as file, Chain("memory", self.layers) as chain:
            chain.write_flat(file.fileno(), chain.blocks())
        self.run(f"open({str(live)!r}, 'wb').write(memory)")
        return flat.read_bytes() == live.read_bytes()


@pytest.fixture(params=["written", "private"])
def child(request, tmp_path):
    child = Child(tmp_path)
    with child.process:
        child.fill(7, 1)
        if request.param == "private":
            child.pages = PrivatePages(child.memory)
            yield child
        elif descriptor := asyncio.run(userfault.take(child.process.pid)):
            with descriptor:
                child.pages = WrittenPages(child.memory, descriptor)
                yield child
        else:
            assert tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (6, 7) or os.getuid()
            pytest.skip("this host's Linux won't record writes")


def test_only_changed_pages_are_stored(child):
    assert child.capture() == [7]
    child.run("memory[:]")
    assert child.capture() == []
    child.run(f"for at in (0, 7 * {PAGE}, 9000 * {PAGE}): memory[at] = memory[at]")
    assert child.capture() == []
    child.fill(PAGES - 1, 1)
    child.fill(20, 2, "bytes")
    child.run(f"os.readv(os.open('/dev/urandom', os.O_RDONLY), [memoryview(memory)[{30 * PAGE}:][:99]])")
    assert child.capture() == [20, 21, 30, PAGES - 1]
    assert child.layers[-1].stat().st_size < 4 * PAGE and child.is_saved()


def test_a_capture_that_was_not_settled_is_in_the_next(child):
    assert child.capture(settle=False) == [7]
    child.fill(9, 1)
    assert child.capture() == [7, 9]
    assert child.is_saved()


def test_a_page_that_goes_back_to_an_earlier_content_is_stored(child):
    child.run("first = memory[:]")
    child.capture()
    child.fill(0, 8192)
    child.capture()
    child.run(f"for at in (0, 7 * {PAGE}, 7000 * {PAGE}): memory[at:at + {PAGE}] = first[at:at + {PAGE}]")
    assert child.capture() == [0, 7, 7000] and child.is_saved()


def test_any_writes_are_saved(child):
    choose = random.Random(1)
    for _ in range(12):
        for _ in range(choose.choice([1, 30])):
            count = choose.choice([1, 1, 3, 256, 700])
            child.fill(choose.randrange(PAGES - count), count, choose.choice([None, None, "bytes"]))
        child.capture(settle=choose.random() < 0.7)
    child.capture()
    assert child.is_saved()


@pytest.mark.parametrize("child", ["written"], indirect=True)
def test_a_scan_that_fails_and_loses_its_marks_loses_no_page(child, monkeypatch):
    scan = child.pages._scan

    def fail(*spans, **options):
        scan(*spans, **options)
        raise PermissionError

    child.capture()
    child.fill(9, 1)
    with monkeypatch.context() as patch:
        patch.setattr(child.pages, "_scan", fail)
        assert child.capture(settle=False) == [9]
    assert child.capture() == [9] and child.is_saved()


RECORDS = {"sections": [RECORDS_AT * PAGE], "kind_at": 48, "order_at": 40, "free_kind": 0xF0000000}


def set_free(child, page, order, free=True):
    """As Linux marks the first page of a free piece."""
    at, record = RECORDS_AT * PAGE + page * 64 + 40, struct.pack("QI", order, RECORDS["free_kind"] * free)
    child.run(f"memory[{at}:{at + 12}] = {record}")


def test_free_pages_are_left_out_and_stored_again_once_they_are_used(child):
    child.memory.learn_page_records(RECORDS)
    fill = f"memory[{8192 * PAGE}:{9216 * PAGE}] = b'x' * {1024 * PAGE}"
    child.run(fill)
    set_free(child, 8192 + 512, 9)
    set_free(child, 8192 + 64, 7)  # no piece starts there
    set_free(child, 8192 + 256, 5)
    assert [page for page in child.capture() if page >= 8192] == list(range(8192, 8192 + 512))

    set_free(child, 8192, 9)
    assert [page for page in child.capture(settle=False) if page >= 8192] == list(range(8192, 8192 + 512))
    child.capture()
    assert child.layers[-1].stat().st_size < 8 * PAGE and child.capture() == []

    for page in (8192, 8192 + 512):
        set_free(child, page, 9, False)
    child.run(fill)
    child.capture()
    assert child.is_saved()


def test_only_memory_that_has_stayed_free_is_released(child):
    child.memory.learn_page_records(RECORDS)
    release = Release(child.memory.mapping, child.memory.free)
    child.run(f"memory[{6144 * PAGE}:] = b'x' * {10240 * PAGE}")
    child.capture()
    for page in range(7168, PAGES, 1024):
        set_free(child, page, 10)
    assert not release.is_due() and release.is_due()
    set_free(child, 7168, 10, False)
    set_free(child, 6144, 10)

    async def run():
        await on_a_thread(release.run)

    asyncio.run(run())
    held = child.memory.mapping.private(swapped=False)
    assert held[held >= 6144].tolist() == list(range(6144, 8192)) and not release.is_due()
    child.run(f"assert memory[{6144 * PAGE}:].count(b'x') == {2048 * PAGE}")
    assert child.memory.most_dirty() - child.memory.written() == 8192 * PAGE
    child.capture()
    assert child.memory.most_dirty() == child.memory.written()


async def test_a_thread_that_makes_no_call_is_given_up_and_runs_on(monkeypatch):
    monkeypatch.setattr("zeish_kernel.vmm.pages.tracee._STOP_SECONDS", 0.2)
    spins = (
        "import signal, sys\nsignal.signal(10, lambda *_: sys.exit(7))\nprint(flush=True)\nwhile True: pass"
    )

    def call():
        with Tracee.held(process.pid) as tracee:
            tracee.call(CLOSE, 99)

    with subprocess.Popen([sys.executable, "-c", spins], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            with pytest.raises(TimeoutError):
                await on_a_thread(call)
            while "TracerPid:\t0\n" not in Path(f"/proc/{process.pid}/status").read_text():
                await asyncio.sleep(0.01)  # until the tracing thread has ended
            process.send_signal(10)
            assert process.wait() == 7
        finally:
            process.kill()


def test_a_release_that_is_out_of_time_has_taken_the_largest_range(child, monkeypatch):
    monkeypatch.setattr("zeish_kernel.vmm.pages.release._PAUSE_SECONDS", 0)
    child.memory.learn_page_records(RECORDS)
    release = Release(child.memory.mapping, child.memory.free)
    child.run(f"memory[{6144 * PAGE}:] = b'x' * {10240 * PAGE}")
    for page in (6144, *range(8192, PAGES, 1024)):
        set_free(child, page, 10)
    assert not release.is_due() and release.is_due()

    async def run():
        await on_a_thread(release.run)

    asyncio.run(run())
    held = child.memory.mapping.private(swapped=False)
    assert held[held >= 6144].tolist() == list(range(6144, 8192))


@pytest.mark.parametrize(
    "lie",
    [
        {"sections": []},
        {"sections": [PAGES * PAGE]},
        {"sections": [-PAGE]},
        {"kind_at": 62},
        {"order_at": "8"},
    ],
)
def test_records_outside_the_guests_memory_are_refused(lie):
    with pytest.raises(GuestError):
        PageRecords.checked({**RECORDS, **lie}, PAGES * PAGE)


@pytest.mark.parametrize("way", [WrittenPages, PrivatePages])
async def test_an_overlay_gives_the_layers_content_and_is_no_change(tmp_path, way):
    child, choose = Child(tmp_path), random.Random(2)
    for number in range(3):
        child.layers.append(tmp_path / f"layer-{number}")
        with PageWriter(child.layers[-1]) as writer:
            for first in choose.sample(range(0, 8192, 256), 20):
                count, skip = choose.choice([1, 5, 64, 200]), choose.randrange(50)
                if choose.random() < 0.3:
                    writer.add_zeros(first + skip, count)
                else:
                    writer.add(first + skip, choose.randbytes(count * PAGE))
            writer.finish()
    with child.process, await userfault.take(child.process.pid) or io.BytesIO() as descriptor:
        with Chain("memory", child.layers) as chain:
            child.memory.overlay = found = overlay.read(chain)
        assert len(found.scattered) and {bool(one.file) for one in found.stretches} == {True, False}
        await child.memory.apply_overlay()
        assert len(child.memory.mapping.private()) < len(found.scattered) + 64
        if way is WrittenPages and isinstance(descriptor, io.BytesIO):
            pytest.skip("this host's Linux won't record writes")
        child.pages = way(child.memory, *[descriptor] * (way is WrittenPages))
        assert child.capture() == []
        mapped = next(one.page for one in found.stretches if one.file and one.page < IN_THE_FILE)
        for page in (mapped, int(found.scattered[0])):  # back to what the file has
            child.run(
                f"memory[{page * PAGE}:{page * PAGE + PAGE}] = open(sys.argv[1], 'rb').read()[{page * PAGE}:][:{PAGE}]"
            )
        assert mapped in child.capture() and child.is_saved()


@pytest.mark.parametrize("hangs", [True, False])
async def test_a_request_that_fails_under_an_overlay_is_blamed_on_the_tracing_only_if_that_failed(
    tmp_path, monkeypatch, hangs
):
    """Firecracker maps its memory file in the middle of a request."""
    child = Child(tmp_path)
    with PageWriter(tmp_path / "layer") as writer:
        writer.add_zeros(0, 64)
        writer.finish()
    if hangs:
        tracing.hang(monkeypatch, MMAP)
    with child.process, Chain("memory", [tmp_path / "layer"]) as chain:
        child.memory.overlay = overlay.read(chain)
        with pytest.raises(MachineError) as caught:
            async with child.memory.overlay_when_mapped():
                while "mapping" not in vars(child.memory):
                    await asyncio.sleep(0.01)
                await asyncio.sleep(0.1)
                raise MachineError("It refused.")
        assert caught.type is (TracingFailed if hangs else MachineError)
        child.run("pass")


@pytest.mark.parametrize("marks", [True, False])
async def test_a_file_may_be_mapped_in_pieces(tmp_path, monkeypatch, marks):
    async def refuse(pid):
        return None

    child, half = Child(tmp_path), PAGES // 2
    with child.process:
        piece = f"mmap.mmap(fd, {half * PAGE}, flags=mmap.MAP_PRIVATE, offset=at)"
        child.run("memory.close(); fd = os.open(sys.argv[1], os.O_RDONLY)")
        child.run(f"low, high = ({piece} for at in (0, {half * PAGE}))")
        if not marks:
            monkeypatch.setattr(userfault, "take", refuse)
        watch = PageWatch(child.memory)
        await watch.attach(child.process.pid)
        watch.prepare()
        child.run("low[-1], high[0], high[-1] = b'abc'")
        with PageWriter(tmp_path / "layer") as writer:
            await watch.capture(writer)
            writer.finish()
        watch.close()
    with Chain("memory", [tmp_path / "layer"]) as chain:
        assert chain.blocks().tolist() == [half - 1, half, PAGES - 1]
        assert b"".join(map(chain.read, chain.runs())).replace(b"\0", b"") == b"abc"


async def test_a_process_that_has_ended_gives_no_descriptor():
    with subprocess.Popen(["true"]) as process:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert await userfault.take(process.pid) is None
