"""What programs expect of an ordinary booted Linux, and of the host's settings."""

import importlib.resources
import shutil

import pytest

from zeish_kernel import Sandbox
from zeish_kernel.base import time_zone

pytestmark = [
    pytest.mark.full,
    pytest.mark.filterwarnings("ignore::zeish_kernel.api.exceptions.EmulationWarning"),
]
ZONES = importlib.resources.files("tzdata") / "zoneinfo"
OFFSET = "import datetime; datetime.datetime.now().astimezone().strftime('%z')"


@pytest.fixture(scope="module")
def box(template):
    with Sandbox.create(timeout=0) as box:
        yield box


def test_a_cell_opens_thousands_of_files(box):
    code = "import os; fds = [os.open('/etc/passwd', 0) for _ in range(5000)]; len([*map(os.close, fds)])"
    assert box.run_code(code).text == "5000"


@pytest.mark.parametrize("user", ["root", "nobody"])
def test_each_user_has_an_ordinary_linux(box, user):
    script = """set -e
        test $(ulimit -Sn) -ge 65536; ulimit -n 500000
        echo $USER $LOGNAME > /dev/stdout; : > /dev/stderr
        for folder in /tmp /var/tmp /run/lock /dev/shm /dev/mqueue; do touch $folder/$USER; done
        test -w /dev/fuse -a -w /dev/null -a -r /dev/urandom -a -r /etc/mtab
        test $(cat /etc/hostname) = $(hostname); getent hosts $(hostname) > /dev/null
        grep -qE '^[0-9a-f]{32}$' /etc/machine-id
        test -r /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/cgroup.procs
        python -Sc 'import os, socket; os.openpty(); socket.socket(type=socket.SOCK_DGRAM, proto=1)'
    """
    assert box.commands.run(script, user=user).stdout == f"{user} {user}\n"


def test_a_user_has_their_other_groups(box):
    box.commands.run("usermod -aG audio daemon")
    assert box.commands.run("id -Gn", user="daemon").stdout == "daemon audio\n"


def test_the_guest_is_in_the_zone_of_the_hosts_file(box, tmp_path, monkeypatch):
    monkeypatch.delenv("TZ", raising=False)
    monkeypatch.setattr(time_zone, "LOCALTIME", localtime := tmp_path / "localtime")
    localtime.symlink_to(ZONES / "Asia/Kathmandu")
    box.commands.run("rm /usr/share/zoneinfo/Asia/Kolkata")
    saved = box.create_snapshot().snapshot_id

    def offsets():
        box.restore(saved)
        return box.run_code(OFFSET).text, box.commands.run("date +%z; date -d 1950-07-01 +%z").stdout.split()

    try:
        assert offsets() == ("'+0545'", ["+0545", "+0530"])
        localtime.unlink()
        localtime.symlink_to(ZONES / "Asia/Kolkata")
        assert offsets() == ("'+0530'", ["+0530", "+0530"]), "the image lacks that zone"
        localtime.unlink()
        shutil.copy(ZONES / "Asia/Tokyo", localtime)
        assert offsets() == ("'+0900'", ["+0900", "+1000"]), "with its history"
        monkeypatch.setenv("TZ", "America/Lima")
        assert offsets() == ("'-0500'", ["-0500", "-0500"])
    finally:
        Sandbox.delete_snapshot(saved)


@pytest.mark.parametrize("content", [None, b"", b"no zone", (ZONES / "UTC").read_bytes()])
def test_a_host_on_utc_or_with_no_zone_sets_none(tmp_path, monkeypatch, content):
    monkeypatch.setattr(time_zone, "LOCALTIME", tmp_path / "localtime")
    if content is not None:
        (tmp_path / "localtime").write_bytes(content)
    assert time_zone.of_host() is None
