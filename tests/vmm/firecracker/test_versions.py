"""The version gates, and the requests that each release is sent."""

from dataclasses import replace

import pytest

from zeish_kernel.errors import HostError, SettingsError
from zeish_kernel.store.records import Hardware, Vmm
from zeish_kernel.vmm.driver import GUEST_MAC, TAP
from zeish_kernel.vmm.firecracker import requests, versions
from zeish_kernel.vmm.firecracker.driver import Firecracker
from zeish_kernel.vmm.firecracker.versions import GIB, Version

SMALL = Hardware(2 * GIB, 1, 16 * GIB, ("image", "disk", "link"))
HERE = Vmm("firecracker", "1.14.4", "8.0.0", "Xeon (GenuineIntel family 6 model 143)", "/bin/firecracker")


@pytest.mark.parametrize("text", ["Firecracker v1.14.2", "1.14.2", "v1.14.2-dev", "1.14.2-35-g81b38b9"])
def test_a_version_is_read_as_firecracker_prints_it(text):
    assert Version.parse(text) == (1, 14, 2)


def test_what_is_not_a_version_is_named():
    with pytest.raises(HostError, match="'usage: foo' isn't a Firecracker version"):
        Version.parse("usage: foo")


@pytest.mark.parametrize(("version", "cause"), [("1.9.1", "older"), ("1.11.0", "older"), ("1.16.0", "vsock")])
def test_refused_releases(version, cause):
    with pytest.raises(HostError, match=f"{version}.*{cause}.*upgrade"):
        versions.check(Version.parse(version), SMALL)


@pytest.mark.parametrize("version", ["1.12.0", "1.13.2", "1.15.1", "1.16.1", "1.17.0", "1.18.0"])
def test_accepted_releases(version):
    assert versions.refusal(Version.parse(version)) is None


@pytest.mark.parametrize("version", ["1.12.1", "1.13.2", "1.14.1"])
def test_old_releases_stop_at_3_gib(version):
    versions.check(Version.parse(version), replace(SMALL, memory=3 * GIB))
    with pytest.raises(SettingsError, match=r"set memory to 3G or less, or use Firecracker 1\.14\.2"):
        versions.check(Version.parse(version), replace(SMALL, memory=3 * GIB + (1 << 20)))


@pytest.mark.parametrize("version", ["1.14.2", "1.15.0", "1.17.0"])
def test_later_releases_have_no_such_limit(version):
    versions.check(Version.parse(version), replace(SMALL, memory=64 * GIB))
    assert versions.max_memory(Version.parse(version)) is None


@pytest.mark.parametrize(
    ("change", "cure"),
    [({"vcpus": 33}, "1 to 32"), ({"vcpus": 0}, "1 to 32"), ({"memory": GIB + 4096}, "whole MiB")],
)
def test_sizes_that_no_release_takes(change, cure):
    with pytest.raises(SettingsError, match=cure):
        versions.check(Version(1, 17, 0), replace(SMALL, **change))


@pytest.mark.parametrize(
    ("version", "field"),
    [("1.12.1", "enable_diff_snapshots"), ("1.13.0", "track_dirty_pages"), ("1.17.0", "track_dirty_pages")],
)
def test_a_load_asks_for_dirty_tracking_by_the_releases_own_name(version, field):
    body = requests.load(Version.parse(version), "state").body
    assert body.keys() == {"snapshot_path", "mem_backend", "resume_vm", field}
    assert body[field] is True


def test_only_1_16_needs_a_snapshot_before_a_resume():
    releases = ["1.12.1", "1.15.1", "1.16.1", "1.17.0"]
    assert [each for each in releases if versions.resume_needs_snapshot(Version.parse(each))] == ["1.16.1"]


def test_a_boot_has_a_network_card_only_if_the_hardware_does():
    plain = [request.route for request in requests.boot(SMALL, "")]
    *_, card, start = requests.boot(replace(SMALL, devices=(*SMALL.devices, "net")), "")

    assert plain == [
        "/machine-config",
        "/cpu-config",
        "/boot-source",
        "/drives/image",
        "/drives/disk",
        "/vsock",
        "/actions",
    ]
    assert (card.body["host_dev_name"], card.body["guest_mac"], start.route) == (TAP, GUEST_MAC, "/actions")


def test_a_snapshot_loads_on_any_patch_of_its_release():
    assert Firecracker.mismatch(replace(HERE, version="1.14.2", program="/elsewhere"), HERE) is None


@pytest.mark.parametrize(
    "change",
    [
        {"cpu": "EPYC (AuthenticAMD family 25 model 1)"},
        {"version": "1.15.0", "format": "9.0.0"},
        {"format": "8.1.0"},
        {"version": "1.13.2"},
        {"name": "qemu"},
    ],
    ids=str,
)
def test_a_mismatch_names_both_sides(change):
    reason = Firecracker.mismatch(replace(HERE, **change), HERE)
    for field, theirs in change.items():
        assert theirs in reason
        assert getattr(HERE, field) in reason


@pytest.mark.parametrize("vcpus", [1, 2])
def test_several_cpus_keep_time_through_kvm(vcpus):
    puts = {each.route: each.body for each in requests.boot(Hardware(1 << 30, vcpus, 1, ()), "")}
    assert ("clocksource=kvm-clock" in puts["/boot-source"]["boot_args"]) == (vcpus > 1)
