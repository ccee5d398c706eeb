"""Files cross each driver's link, also when a restored machine asks for one."""

import os

import pytest


@pytest.mark.core
def test_a_restored_machine_fetches_a_file_and_gives_one_back(launch, tmp_path):
    content = os.urandom(1_200_000)
    (tmp_path / "in.bin").write_bytes(content)
    kernel = launch(cwd=tmp_path)
    kernel.run("%snapshot early")
    kernel.run("%restore early")
    kernel.run("with open('out.bin', 'wb') as file: file.write(open('in.bin', 'rb').read()[-1000:])")
    assert (tmp_path / "zeish-out/console/out.bin").read_bytes() == content[-1000:]
