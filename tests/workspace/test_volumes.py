"""A volume's rules, with machines that are plain folders. ZEISH_TEST_SEEDS gives the model more seeds."""

import asyncio
import itertools
import os
import stat
import time
from dataclasses import dataclass, field

import pytest
from workspace.plain_guest import PlainGuest, tree_of
from workspace.test_model import Model

from zeish_kernel.api import volumes as v
from zeish_kernel.api.exceptions import NotEnoughSpaceException
from zeish_kernel.base.home import Home
from zeish_kernel.errors import RequestRefused, StoreFull
from zeish_kernel.link import Weighed
from zeish_kernel.machine.machine import Machine
from zeish_kernel.machine.sandboxd import Sandboxd
from zeish_kernel.sandboxes import Host
from zeish_kernel.settings import Settings
from zeish_kernel.workspace.file_sync import FileSync
from zeish_kernel.workspace.volumes import volume as stored
from zeish_kernel.workspace.volumes.mounts import WithVolumes

MINE = {"uid": os.getuid(), "gid": os.getgid()}


class Tenant(Host):
    """With one volume."""

    quota = 1 << 30

    async def room_to_store(self):
        if (room := self.quota - await self.volumes.stored()) <= 0:
            raise StoreFull("It is full.")
        return room

    def make(self, kind, path, **arguments):
        return kind(volume_id=self.info.volume_id, path=path, **arguments)

    async def write(self, path, *chunks):
        async def body():
            for chunk in chunks:
                yield chunk

        (operation := self.make(v.WriteVolumeFile, path, mode=0o644, **MINE)).feed(body())
        await self.call(operation)

    async def tree(self):
        found = {}
        for one in await self.call(self.make(v.ListVolumeFiles, "/", depth=100)):
            if one.type == "file":
                chunks = self.stream(self.make(v.ReadVolumeFile, one.path))
                found[one.path[1:]] = b"".join([chunk async for chunk in chunks])
            else:
                found[one.path[1:]] = f"-> {one.target}" if one.target else "folder"
        return found


@dataclass
class Box:
    """A sandbox's volumes with its machine, and their `User`."""

    home: Home
    settings: Settings = field(default_factory=lambda: Settings(workspace="none"))
    notices: list = field(default_factory=list)
    guest: PlainGuest | None = None
    notebook = None

    def notify(self, text):
        self.notices.append(text)

    @property
    def folder(self):
        return self.guest.folder

    async def turn_to(self, guest, reason):
        old, self.guest = self.guest, guest
        await self.workspace.attach(guest, reason)
        await self.sync()
        if old:
            await old.stop()

    async def sync(self):
        """Returns what it said."""
        self.is_out = await self.workspace.sync(self.guest)
        said, self.notices[:] = "\n".join(self.notices), []
        return said


@pytest.fixture
def disks(tmp_path):
    return (tmp_path / f"disks/{number}" for number in itertools.count())


@pytest.fixture
async def tenant(tmp_path):
    host = Tenant(Home(tmp_path / "home"))
    host.info = await host.call(v.CreateVolume(name="data"))
    yield host
    await host.close()


@pytest.fixture
async def mount(tenant, disks, monkeypatch, open_in_guest):
    async def never(self, rounds):
        pass

    monkeypatch.setattr(FileSync, "_follow", never)
    monkeypatch.setattr("os.sync", lambda: None)
    made = []

    async def start(guest=None, host=tenant):
        made.append(box := Box(host.store.home))
        mounted = {"/mnt": await host.volumes.find(tenant.info.volume_id)}
        box.workspace = WithVolumes(box, host.volumes, mounted, box.notify)
        await box.turn_to(guest or PlainGuest(next(disks), is_volume=True), "start")
        return box

    yield start
    for box in made:
        await box.guest.stop()


def has_all(tree, contents):
    """Each one's last write, since lines may have been merged."""
    kept = [one for one in tree.values() if isinstance(one, bytes)]
    return all(any(content[content.rindex(b"<") :] in one for one in kept) for content in contents)


@pytest.mark.parametrize("seed", range(int(os.environ.get("ZEISH_TEST_SEEDS", 4))))
async def test_machines_and_the_volume_have_the_tree_of_a_plain_folder(tenant, mount, disks, tmp_path, seed):
    (plain := tmp_path / "plain").mkdir()
    model, neighbour = Model(seed, plain, plain, "", None), Tenant(tenant.store.home)
    boxes, saved = [await mount(), await mount(), await mount(host=neighbour)], []
    for _ in range(40):
        box = model.random.choice(boxes)
        step = model.random.choice(
            ["cell"] * 4 + ["all_at_once"] * 2 + ["client", "save", "restore", "copy", "boot"]
        )
        print("--", step, boxes.index(box))
        written = set()
        time.sleep(0.005)  # a file's ctime comes from a coarse clock
        if step == "cell":
            model.change(box.folder, plain)
            await box.sync()
            assert await tenant.tree() == tree_of(plain)
        elif step == "all_at_once":
            for one in boxes:
                model.change(one.folder)
                written |= {content for content in tree_of(one.folder).values() if isinstance(content, bytes)}
            written -= set(tree_of(plain).values())
            await asyncio.gather(*(one.sync() for one in boxes))
            assert has_all(await tenant.tree(), written)
        elif step == "client" and (path := model.path()) not in tree_of(plain) and "/" not in path:
            await tenant.write(path, content := b"<%d>" % next(model.numbers))
            (plain / path).write_bytes(content)
        elif step == "save":
            saved.append(box.guest.copy_to(next(disks)))
        elif step == "restore" and saved:
            await box.turn_to(model.random.choice(saved).copy_to(next(disks)), "restore")
        elif step == "copy" and saved:
            await box.guest.stop()
            boxes[boxes.index(box)] = await mount(model.random.choice(saved).copy_to(next(disks)))
        elif step == "boot":
            await box.guest.stop()
            boxes[boxes.index(box)] = await mount(PlainGuest(box.guest.disk, booted=True, is_volume=True))
        for one in boxes * 2:
            print(await one.sync())
        if step == "all_at_once":
            model.take_from(box.folder)
        assert all(one.is_out for one in boxes)
        assert await tenant.tree() == tree_of(plain) and has_all(tree_of(plain), written)
        for one in boxes:
            assert tree_of(one.folder, times=True) == tree_of(box.folder, times=True)
            assert tree_of(one.folder) == tree_of(plain)
    volume, sizes = await tenant.volumes.find(tenant.info.volume_id), map(len, tree_of(plain).values())
    assert volume.stored() == (64 << 10) + sum(max(size, 4096) for size in sizes)
    large = {stored.content_of(entry) for entry in volume.view.values() if entry.size > 32 << 10}
    assert not volume.listeners or set(os.listdir(volume.folder / "large")) == large
    for guest in saved:
        await guest.stop()
    await neighbour.close()


async def test_of_two_writers_the_first_keeps_the_name_and_the_other_is_told(tenant, mount):
    one, two, long = await mount(), await mount(), "n" * 255
    for box, content in ((one, b"1"), (two, b"2")):
        for name in ("f.txt", long):
            (box.folder / name).write_bytes(content)
        (box.folder / "same").write_bytes(b"=")
    (two.folder / "f.guest-1.txt").write_bytes(b"taken")
    await one.sync()
    assert "this sandbox's is /mnt/f.guest-2.txt" in await two.sync()
    tree = await tenant.tree()
    assert (tree["f.txt"], tree["f.guest-2.txt"], tree[long]) == (b"1", b"2", b"1")
    assert sorted(tree.values()) == [b"1", b"1", b"2", b"2", b"=", b"taken"]


async def test_lines_that_several_keep_adding_to_a_log_are_merged(tenant, mount):
    await tenant.write("run.log", b"start\n")
    boxes, lines = [await mount() for _ in range(3)], [b"start"]
    for turn in range(4):
        for number, box in enumerate(boxes):
            lines.append(b"%d of %d" % (turn, number))
            with (box.folder / "run.log").open("ab") as log:
                log.write(lines[-1] + b"\n")
        assert await asyncio.gather(*(box.sync() for box in boxes)) == [""] * 3
        assert sorted((await tenant.tree())["run.log"].splitlines()) == sorted(lines)
    tree = await tenant.tree()
    for box in boxes:
        assert not await box.sync() and tree_of(box.folder) == tree and len(tree) == 1


async def test_a_restore_first_takes_the_old_machines_files_out(tenant, mount, disks):
    box = await mount()
    saved = box.guest.copy_to(next(disks))
    (box.folder / "late").write_bytes(b"background")
    await box.turn_to(saved, "restore")
    assert await tenant.tree() == tree_of(box.folder) == {"late": b"background"}


async def test_every_name_crosses_and_none_reaches_the_hosts_filesystem(tenant, mount, tmp_path):
    one, two = await mount(), await mount()
    names = [
        ".git/config",
        "__pycache__/a.pyc",
        "zeish-out/n/x",
        ".zeish",
        "v/pyvenv.cfg",
        "id_rsa",
        "a\n\udcff",
        "tree.db",
    ]
    for name in names:
        (one.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (one.folder / name).write_bytes(b"x" * 40_000)
        (one.folder / name).chmod(0o6777)
    (one.folder / "out").symlink_to(tmp_path)
    os.mkfifo(one.folder / "pipe")
    assert await one.sync() == "Not copied out: /mnt/pipe (not a plain file)."
    await two.sync()
    assert {stat.S_IMODE((two.folder / name).stat().st_mode) for name in names} == {0o777}
    assert len(await tenant.tree()) == len(names) + 6
    hostile = [
        "../escaped",
        "/escaped",
        "out/escaped",
        "a\0b",
        "\ud800",
        "\udcc3\udca9",
        "",
    ]
    before, rows = (
        await tenant.tree(),
        [[path, stat.S_IFDIR | 0o7777, 0, 0, "", "", -1, 0] for path in hostile],
    )
    for row in [*rows, ["device", stat.S_IFCHR | 0o666, 0, 0, "", ""], ["v", 0, 0, 0, "", ""]]:
        one.guest.lies["changes"] = lambda data, blobs, row=row: data.update(changes=[row])
        await one.sync()
    assert await tenant.tree() == before and not list(tmp_path.rglob("escaped"))
    kept = [path.lstat().st_mode for path in (tmp_path / "home/volumes").rglob("*")]
    assert all(stat.S_ISDIR(mode) or (stat.S_ISREG(mode) and not mode & 0o7111) for mode in kept)


async def test_what_passes_the_quota_waits_in_the_machine_and_each_call_says_so(tenant, mount):
    tenant.quota, box = await tenant.volumes.stored() + 100_000, await mount()
    await tenant.write("first", b"1" * 60_000)
    with pytest.raises(NotEnoughSpaceException, match="storage is used up"):
        await tenant.write("second", *[b"2" * 1000] * 60)
    await tenant.write("first", b"1" * 70_000)
    for name, size in (("part-1", 80_000), ("part-2", 1)):
        (box.folder / name).write_bytes(b"3" * size)
    for _ in range(2):
        assert "Not copied out: /mnt/part-1 (the storage is used up" in await box.sync()
    assert set(await tenant.tree()) == {"first", "part-2"}
    await box.workspace.close()
    assert box.notices.pop() == "It ended with files that aren't in its volume: /mnt/part-1."
    tenant.quota = 0
    (box.folder / "first").unlink()
    await box.sync()
    assert await tenant.volumes.stored() == (64 << 10) + 4096
    tenant.quota = 1 << 30
    assert not await box.sync() and set(await tenant.tree()) == {"part-1", "part-2"}
    await tenant.call(v.DestroyVolume(volume_id=tenant.info.volume_id))
    assert await tenant.volumes.stored() == 0


async def test_writers_at_once_share_one_quota_and_one_bound_on_files(tenant, mount, monkeypatch):
    tenant.quota, boxes = await tenant.volumes.stored() + 100_000, [await mount() for _ in range(4)]
    for number, box in enumerate(boxes):
        (box.folder / f"f{number}").write_bytes(b"x" * 60_000)
    await asyncio.gather(*(box.sync() for box in boxes))
    assert len(await tenant.tree()) == 1
    with tenant.volumes.use.arrival(tenant.quota) as count, pytest.raises(NotEnoughSpaceException):
        count(30_000)
        await tenant.write("upload", b"x" * 30_000)
    monkeypatch.setattr(stored, "MOST_ENTRIES", 3)
    with pytest.raises(NotEnoughSpaceException, match="3 files"):
        await tenant.write("a/b/c", b"")
    assert len(await tenant.tree()) == 1


async def test_a_long_path_counts_as_several_files(tenant, monkeypatch):
    monkeypatch.setattr(stored, "MOST_ENTRIES", 3)
    await tenant.write("a" * 255, b"")
    await tenant.write(name := "é" * 127 + "x", b"")
    with pytest.raises(NotEnoughSpaceException):
        await tenant.write("b", b"")
    await tenant.call(tenant.make(v.RemoveVolumeFile, name))
    for name in "bc":
        await tenant.write(name, b"")


async def test_what_a_machine_says_of_its_volumes_is_bounded(tenant, mount, monkeypatch):
    box, call = await mount(), PlainGuest.call

    async def weighed(self, service, *args, **options):
        (reply := Weighed(*await call(self, service, *args, **options))).weight = heavy
        return reply

    monkeypatch.setattr(PlainGuest, "call", weighed)
    (box.folder / "f").write_text("1")
    heavy = 193 << 20
    assert "far too many files" in await box.sync() and not await tenant.tree()
    heavy = 191 << 20
    assert not await box.sync() and not await box.sync() and await tenant.tree() == {"f": b"1"}
    for number in range(2000):  # its base now takes the rest
        box.workspace._mounts[box.guest][0].sync.peers[0].record({f"{number:2000}": "?"})
    assert "far too many files" in await box.sync()


async def test_a_process_that_dies_in_a_change_leaves_the_old_tree_and_no_litter(tenant):
    await tenant.write("f", b"1" * 40_000)
    folder = (await tenant.volumes.find(tenant.info.volume_id)).folder
    (folder / "large/0123456789abcdef").write_bytes(b"2" * 40_000)
    (folder / "mark").write_bytes(b"!")
    assert await tenant.tree() == {"f": b"1" * 40_000} and len(os.listdir(folder / "large")) == 1


async def test_a_mount_holds_no_descriptor_and_another_realm_sees_nothing(tenant, mount):
    await tenant.write("f", b"x")
    guests = [await mount() for _ in range(3)]
    links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    assert guests and not [link for link in links if "/home/volumes/" in link]
    other = Host(tenant.store, realm="other")
    assert not (await other.call(v.ListVolumes())).items
    assert not (await other.call(v.DestroyVolume(volume_id=tenant.info.volume_id))).done
    with pytest.raises(v.VolumeNotFoundException):
        await other.call(tenant.make(v.GetVolumeFile, "f"))


@pytest.mark.parametrize("abilities", [[], ["kernels.start"], ["kernels.start", "tree.begin"]])
async def test_a_machine_that_is_too_old_is_refused(mount, abilities):
    (old := object.__new__(Machine)).sandboxd = Sandboxd.of(abilities)
    with pytest.raises(RequestRefused, match="can't mount volumes"):
        await (await mount()).workspace.attach(old, "restore")
