"""What an earlier release stored, made by that release's own code from the repository's history."""

import subprocess
import uuid
from pathlib import Path

import pytest

RELEASES = ["d315fbf"]
CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(params=RELEASES)
def old_code(request, tmp_path):
    folders = ["guest", "provisioner", "zeish_kernel"]
    archive = subprocess.run(["git", "archive", request.param, *folders], cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout has no history")
    (old := tmp_path / "old").mkdir()
    subprocess.run(["tar", "-x", "-C", old], input=archive.stdout, check=True)
    return old


def test_a_snapshot_restores_forks_and_saves_again(launch, old_code):
    settings = {"snapshot_scope": f"test-{uuid.uuid4().hex}", "preload": False}
    path = f"{old_code}:{old_code}/guest:{old_code}/provisioner"
    old = launch(env={"PYTHONPATH": path}, **settings)
    old.run("data = bytearray(b'ab' * (8 << 20))\nopen('/root/kept', 'w').write('precious')")
    old.run("%snapshot old")
    old.stop()

    kernel = launch(**settings)
    kernel.run("%restore old")
    magics = kernel.value("open(__import__('zeish_guest.shell.host').shell.host.__file__).read()")
    assert magics == (old_code / "guest/zeish_guest/shell/host.py").read_text()
    kernel.run("data[0] = 0\nopen('result.txt', 'w').write('out')")
    assert [path.read_text() for path in kernel.cwd.rglob("result.txt")] == ["out"]
    kernel.run("%%fork 2\ndata.count(b'ab') + fork_index")
    kernel.run("%snapshot new")
    kernel.run("%restore new")
    found = kernel.value("[run.value for run in forks], open('/root/kept').read()")
    assert found == ([(8 << 20) - 1, 8 << 20], "precious")
