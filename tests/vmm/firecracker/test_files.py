"""The files and sockets that are shared with a Firecracker, which may be hostile."""

import asyncio
import errno
import os
import socket

import pytest

from zeish_kernel.base import sizes
from zeish_kernel.errors import GuestError, HostError, MachineError, SnapshotError
from zeish_kernel.machine import space
from zeish_kernel.store.chain import Chain
from zeish_kernel.store.layer import data_extents
from zeish_kernel.store.pages import PAGE, PageWriter
from zeish_kernel.vmm.disks.fuse_disk import fuse_mounts
from zeish_kernel.vmm.disks.raw_disk import RawDisk
from zeish_kernel.vmm.firecracker import diff
from zeish_kernel.vmm.firecracker.diff import Diff
from zeish_kernel.vmm.firecracker.driver import Firecracker
from zeish_kernel.vmm.kvm.api import Api, Unreachable
from zeish_kernel.vmm.kvm.sockets import connect_vsock

SIZE = 8 << 20


def placed(folder) -> Diff:
    changes = Diff(folder, SIZE, inherit=True)
    changes.place(SIZE)
    return changes


def pages_of(changes: Diff, layer) -> dict[int, bytes]:
    with PageWriter(layer) as writer:
        changes.write_to(writer)
        writer.finish()
    with Chain("memory", [layer]) as chain:
        return {
            run.block + step: chain.read(run)[step * PAGE :][:1]
            for run in chain.runs()
            for step in range(run.length)
        }


def test_a_diff_tells_written_zeros_from_holes_and_gathers_until_cleared(tmp_path):
    changes = placed(tmp_path)
    os.pwrite(changes.file.fd, b"a" * PAGE + bytes(PAGE) + b"b" * PAGE, 255 * PAGE)
    assert pages_of(changes, tmp_path / "1") == {255: b"a", 256: b"\0", 257: b"b"}

    os.pwrite(changes.file.fd, b"c" * PAGE, 255 * PAGE)
    assert pages_of(changes, tmp_path / "2") == {255: b"c", 256: b"\0", 257: b"b"}

    changes.clear()
    assert pages_of(changes, tmp_path / "3") == {}
    changes.close()


def test_a_diff_ends_where_the_guests_memory_does(tmp_path):
    changes = placed(tmp_path)
    os.pwrite(changes.file.fd, b"x" * 3 * PAGE, SIZE - PAGE)
    os.pwrite(changes.file.fd, b"y", 2 * SIZE)

    assert pages_of(changes, tmp_path / "layer") == {SIZE // PAGE - 1: b"x"}
    changes.close()


def test_a_file_with_coarse_holes_is_never_a_diff(tmp_path, monkeypatch):
    monkeypatch.setattr(diff.os, "lseek", lambda *arguments: 2 << 20)
    with pytest.raises(HostError, match="shmem_enabled"):
        placed(tmp_path)


def test_a_diff_moves_to_the_disk_while_the_host_is_short_of_memory(tmp_path, monkeypatch):
    changes = placed(tmp_path)
    in_memory = changes.file
    os.pwrite(in_memory.fd, b"a" * PAGE + bytes(PAGE), PAGE)
    with monkeypatch.context() as patch:
        patch.setattr(diff, "available_memory", lambda: 1 << 20)
        changes.place(SIZE)
    assert (changes.file.name, os.fstat(in_memory.fd).st_blocks) == ("diff", 0)

    changes.place(SIZE)
    assert pages_of(changes, tmp_path / "layer") == {1: b"a", 2: b"\0"}
    changes.clear()
    changes.place(SIZE)
    assert changes.file == in_memory
    changes.close()


def test_a_move_that_failed_leaves_no_stale_page_for_a_later_snapshot(tmp_path, monkeypatch):
    def fill_the_disk(fd, data, offset):
        os.pwrite(fd, data, offset)
        raise OSError(errno.ENOSPC, "full")

    changes = placed(tmp_path)
    os.pwrite(changes.file.fd, b"a" * PAGE, 0)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(diff, "available_memory", lambda: 1 << 20)
        patch.setattr(diff, "write_at", fill_the_disk)
        changes.place(SIZE)
    changes.place(SIZE)
    changes.clear()

    monkeypatch.setattr(diff, "available_memory", lambda: 1 << 20)
    changes.place(SIZE)
    assert (changes.file.name, pages_of(changes, tmp_path / "layer")) == ("diff", {})
    changes.close()


def test_with_no_memory_and_no_disk_to_use_a_snapshot_is_refused(tmp_path, monkeypatch):
    changes = Diff(tmp_path, SIZE, inherit=True)
    monkeypatch.setattr(diff, "available_memory", lambda: 1 << 20)
    monkeypatch.setattr(diff.os, "lseek", lambda *arguments: 2 << 20)
    with pytest.raises(SnapshotError, match="only 1 MiB free"):
        changes.place(SIZE)

    monkeypatch.setattr(diff, "available_memory", lambda: 2 * SIZE)
    changes.place(SIZE)
    assert changes.fds == [changes.file.fd]
    changes.close()


def test_free_memory_is_the_least_that_any_cgroup_above_leaves(tmp_path, monkeypatch):
    (tmp_path / "own").write_text("0::/user.slice/jupyter\n")
    for group, limit in (("user.slice", 1000), ("user.slice/jupyter", "max")):
        (tmp_path / group).mkdir()
        stat = "anon 850\ninactive_file 30\nactive_file 20\n"
        for name, text in (("max", limit), ("current", 900), ("stat", stat)):
            (tmp_path / group / f"memory.{name}").write_text(f"{text}\n")
    monkeypatch.setattr(sizes, "CGROUPS", tmp_path)
    monkeypatch.setattr(sizes, "OWN_CGROUP", tmp_path / "own")

    assert sizes.available_memory() == 150


@pytest.mark.parametrize("swap", [lambda path: path.symlink_to(__file__), os.mkfifo], ids=["link", "pipe"])
def test_salvage_reads_only_a_plain_file(tmp_path, swap):
    swap(tmp_path / "disk")
    with pytest.raises(SnapshotError, match="%vm reset"):
        Firecracker.salvage(tmp_path, [], SIZE, tmp_path / "layer")
    assert not (tmp_path / "layer").exists()


def test_only_a_folders_own_fuse_mounts_are_found():
    table = rb"""20 1 8:1 / /h/my\040vm/shared rw shared:1 - ext4 /dev/sda1 rw
21 1 0:40 / /h/my\040vm/disk rw,nosuid shared:2 master:1 - fuse /dev/fuse rw,user_id=1000
22 1 0:41 / /h/my\040vm2/disk rw - fuse /dev/fuse rw,user_id=1000
"""
    assert fuse_mounts(table, "/h/my vm") == ["/h/my vm/disk"]


@pytest.fixture
async def listen(tmp_path, monkeypatch):
    """Serves fixed bytes on a path too long for an address. Returns the path and what was heard."""
    folder = tmp_path / ("long" * 40)
    folder.mkdir()
    monkeypatch.chdir(folder)
    servers, heard = [], []

    async def start(answer: bytes):
        async def serve(reader, writer):
            heard.append(await reader.read(1000))
            writer.write(answer)
            writer.close()

        servers.append(await asyncio.start_unix_server(serve, "socket"))
        return folder / "socket", heard

    yield start
    for server in servers:
        server.close()


async def test_the_vsock_handshake_leaves_the_guests_first_bytes(listen):
    path, heard = await listen(b"OK 1073741824\nhello")
    with await connect_vsock(path, 1024) as stream:
        assert await asyncio.get_running_loop().sock_recv(stream, 99) == b"hello"
        assert (stream.getblocking(), stream.family) == (False, socket.AF_UNIX)
    assert heard == [b"CONNECT 1024\n"]


@pytest.mark.parametrize("answer", [b"", b"OK", b"NO 1\n", b"OK " + b"1" * 9999])
async def test_any_other_answer_means_try_again(listen, answer):
    path, _ = await listen(answer)
    with pytest.raises(ConnectionRefusedError):
        await connect_vsock(path, 1024)


async def test_a_link_to_another_socket_is_not_followed(listen, tmp_path):
    path, heard = await listen(b"OK 1\n")
    (tmp_path / "link").symlink_to(path)

    with pytest.raises(OSError, match="non-socket"):
        await connect_vsock(tmp_path / "link", 1024)
    with pytest.raises(Unreachable):
        await Api(tmp_path / "link", "VMM").request("GET", "/version")
    assert heard == []


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (b'HTTP/1.1 400 \r\n\r\n{"fault_message": "No such\\ndrive."}', "refused `GET /x`: No such drive.$"),
        (b'HTTP/1.1 500 \r\n\r\n["It failed", "No such file"]', "`GET /x`: It failed: No such file$"),
        (b"HTTP/1.1 200 \r\n\r\n[1]", "isn't a JSON object"),
        (b"", "didn't answer `GET /x`"),
    ],
)
async def test_the_apis_failures_become_ours(listen, monkeypatch, answer, message):
    monkeypatch.setenv("ALL_PROXY", "unusable://")
    path, _ = await listen(answer)
    with pytest.raises(MachineError, match=message):
        await Api(path, "VMM").request("GET", "/x")


def test_only_whole_clusters_of_sane_free_extents_are_discarded(tmp_path):
    (tmp_path / "disk").write_bytes(b"x" * SIZE)
    listed = [[4096, 1 << 20], [SIZE - 1, 2], [-1, 5], "no", [2 << 20, 0.5], [4 << 20, 1 << 16]]
    RawDisk(tmp_path, [], SIZE).discard(space._checked_extents(listed, SIZE))
    with (tmp_path / "disk").open("rb") as file:
        assert list(data_extents(file.fileno())) == [
            (0, 1 << 16),
            (1 << 20, 4 << 20),
            ((4 << 20) + (1 << 16), SIZE),
        ]
    with pytest.raises(GuestError, match="overlap"):
        space._checked_extents([[0, SIZE]] * 2, SIZE)
