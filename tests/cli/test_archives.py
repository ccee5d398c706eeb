"""Export, import, and a snapshot's life beyond the host that made it."""

import json
from dataclasses import replace
from random import Random

import pytest
import store_model
from store_model import ModelMachine, flatten

from zeish_kernel.archive import rescue, stream, transfer
from zeish_kernel.base.home import Home
from zeish_kernel.errors import GuestError, SnapshotError
from zeish_kernel.images import catalog
from zeish_kernel.store import names
from zeish_kernel.store.store import Store


@pytest.mark.full
def test_an_export_restores_under_another_home(launch, zeish, tmp_path):
    kernel = launch()
    kernel.run("x = 41\nopen('/root/f', 'w').write('on disk')\n%snapshot work")
    assert "secret" in zeish("export", "work", "--scope", kernel.settings["snapshot_scope"]).stderr
    assert (tmp_path / "work.zeish").stat().st_mode & 0o077 == 0

    other = tmp_path / "other home"
    zeish("import", "work.zeish", home=other)
    zeish("install", "--from-snapshot", "work", home=other)
    zeish("snapshots", "rm", "work", home=other)
    zeish("gc", "--automatic", home=other)
    warm = launch(env={"ZEISH_HOME": str(other)}, manager={"kernel_name": "zeish-work"}, memory="1G")
    assert warm.value("x, open('/root/f').read()") == (41, "on disk")
    assert "of 2 GiB" in warm.run("%vm").shown
    warm.stop()

    (held,) = json.loads(zeish("snapshots", "--json", home=other).stdout)
    zeish("snapshots", "rm", held["id"], home=other)
    assert json.loads(zeish("gc", "--json", home=other).stdout)["used"] < 8 << 20


@pytest.mark.full
def test_a_snapshot_that_cannot_load_is_refused_by_name_and_gives_its_files(kernel, zeish, tmp_path):
    kernel.run(
        "!mkdir -p '/root/my data' && echo précieux > '/root/my data/é.txt' && rm -rf /usr/bin/python3*"
    )
    kernel.run("x = 1\n%snapshot far")
    scope = kernel.settings["snapshot_scope"]
    with Store(kernel.home) as store:
        node = names.resolve(store, scope, "far")
        platform = node.manifest.platform
        for change, named in (
            ({"version": "99.1.0", "format": "99.1"}, "QEMU 99.1.0"),
            ({"cpu": "Other at 1 MHz"}, "Other"),
        ):
            manifest = replace(node.manifest, platform=replace(platform, vmm=replace(platform.vmm, **change)))
            store.db.connection.execute(
                "UPDATE nodes SET manifest = ? WHERE id = ?", (manifest.dumps(), node.id)
            )
            error = kernel.attempt("%restore far").error
            assert named in error and "zeish snapshots files" in error
    assert kernel.value("x") == 1
    zeish("snapshots", "files", "far", "out", "--scope", scope)
    assert (tmp_path / "out/root/my data/é.txt").read_text() == "précieux\n"


@pytest.mark.parametrize("name", ["../up", "/etc/passwd", "a/../../b", "a//b", "", "a\0"])
def test_a_rescued_file_stays_in_its_folder(tmp_path, name):
    with pytest.raises(GuestError):
        rescue.destination(tmp_path, name)


@pytest.fixture
def small(tmp_path, monkeypatch):
    """An archive of a few pages, the content that it holds, and an empty store."""
    with Store(Home(tmp_path / "source")) as source, Store(Home(tmp_path / "target")) as target:
        (tmp_path / "root").write_bytes(b"hsqs" + Random(0).randbytes(5000))
        image = catalog.adopt(
            source.home, tmp_path / "root", python="/bin/python", env={}, workdir="", user=""
        )
        hardware = replace(store_model.HARDWARE, memory=256 << 20, disk=64 << 20)
        monkeypatch.setattr(
            store_model, "PLATFORM", replace(store_model.PLATFORM, image=image.id, hardware=hardware)
        )
        machine, random = ModelMachine(source), Random(1)
        for _ in range(4):
            machine.write(random)
            node = machine.snapshot()
        transfer.export(source, node, "small", tmp_path / "small.zeish")
        yield tmp_path / "small.zeish", machine.content, target


def refused(store, path, data):
    path.write_bytes(data)
    with pytest.raises(SnapshotError) as caught:
        transfer.import_(store, path, "scope")
    assert not names.entries(store, "scope") and not list(store.files.iterdir())
    assert not list(store.home.path.glob("images/files/*")) and not list(store.owners.glob("*/*"))
    return str(caught.value)


def test_an_archive_holds_every_byte(small):
    path, content, store = small
    name, node = transfer.import_(store, path, "scope")
    read = (
        flatten(store, "memory", node.memory, store_model.MEMORY),
        flatten(store, "disk", node.disk, store_model.DISK),
    )
    assert (name, read, store.state(node), node.manifest.platform.imported) == (
        "small",
        content,
        b"devices",
        True,
    )


def test_a_cut_or_corrupt_archive_is_refused_whole(small):
    path, _, store = small
    whole, random = path.read_bytes(), Random(0)
    for cut in [0, 7, 16, 20, len(whole) - 1, *random.sample(range(len(whole)), 30)]:
        assert "refused" in refused(store, path, whole[:cut])
    for at in random.sample(range(40, len(whole)), 30):
        assert "refused" in refused(store, path, whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
    assert "refused" in refused(store, path, whole + b"more")
    assert "format 2" in refused(store, path, whole[:8] + b"\2" + whole[9:])


def rewritten(path, change):
    """The archive with its records changed, under a checksum that holds."""
    with path.open("rb") as file:
        reader = stream.Reader(file)
        records = [reader.record(1 << 30) for _ in range(3)]
        for _ in range(3):
            records += [*iter(lambda: reader.record(1 << 30), b""), b""]
    change(records)
    with path.with_suffix(".new").open("w+b") as file:
        writer = stream.Writer(file)
        for record in records:
            writer.record(record)
        writer.finish()
    return path.with_suffix(".new").read_bytes()


def in_header(*keys, value):
    def change(records):
        header = place = json.loads(records[0])
        for key in keys[:-1]:
            place = place[key]
        place[keys[-1]] = value
        records[0] = json.dumps(header).encode()

    return change


@pytest.mark.parametrize(
    "change",
    [
        in_header("name", value="../../escape"),
        in_header("platform", "image", value="../../../etc/passwd"),
        in_header("platform", "image", value="f" * 64),
        in_header("platform", "vmm", "name", value="/bin/sh"),
        in_header("platform", "hardware", "vcpus", value="1 -drive file=/etc/shadow"),
        in_header("platform", "hardware", "memory", value=1 << 60),
        in_header("platform", "hardware", "devices", value=["image", "disk", "link", "9p"]),
        lambda records: records.insert(-1, (1 << 40).to_bytes(8, "little") + bytes(1 << 16)),
        lambda records: records.insert(-1, records[-2]),
    ],
)
def test_a_crafted_archive_is_refused_whole(small, change):
    path, _, store = small
    assert "refused" in refused(store, path, rewritten(path, change))


def test_no_program_is_taken_from_an_archive(small):
    path, _, store = small
    path.write_bytes(rewritten(path, in_header("platform", "vmm", "program", value="/tmp/evil")))
    assert transfer.import_(store, path, "scope")[1].manifest.platform.vmm.program == ""
