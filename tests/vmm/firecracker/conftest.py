import shutil

import pytest

from zeish_kernel.base.home import Home


@pytest.fixture
def empty_home(tmp_path) -> Home:
    return Home(tmp_path / "home")


@pytest.fixture
def script():
    """Makes a program that answers Firecracker's two version flags and does nothing else."""

    def text(version: str, saves: str = "11.0.0") -> bytes:
        return f"""#!/bin/sh
case $1 in
--version) printf 'Firecracker v{version}\\n\\n2030-01-01 Firecracker exiting\\n' ;;
--snapshot-version) echo v{saves} ;;
*) echo "not a real VMM"; exit 1 ;;
esac
""".encode()

    return text


@pytest.fixture
def on_path(tmp_path, monkeypatch):
    """Leaves on PATH only the few tools that a launch needs. Call it to add a `firecracker`."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for tool in filter(None, map(shutil.which, ("setpriv", "bwrap"))):
        (folder / tool.rpartition("/")[2]).symlink_to(tool)
    monkeypatch.setenv("PATH", str(folder))

    def put(content: bytes):
        (folder / "firecracker").write_bytes(content)
        (folder / "firecracker").chmod(0o755)
        return folder / "firecracker"

    return put
