import itertools

import pytest
from workspace.plain_guest import Kernel

from zeish_guest.workspace import writers
from zeish_guest.workspace.outside import Outside
from zeish_kernel import settings
from zeish_kernel.base.home import Home
from zeish_kernel.workspace.file_sync import FileSync


@pytest.fixture
def root(tmp_path):
    (tmp_path / "project/.git").mkdir(parents=True)
    (tmp_path / "outside").mkdir()
    return tmp_path / "project"


@pytest.fixture
def open_in_guest(monkeypatch):
    """What a plain guest takes to be open for writing."""
    found = {}
    monkeypatch.setattr(writers, "below", lambda folder: dict(found))
    return found


@pytest.fixture
async def plain_kernel(root, tmp_path, monkeypatch, open_in_guest):
    """Starts a workspace whose machine is a plain folder."""

    async def never(self, rounds):
        pass

    monkeypatch.setattr(FileSync, "_follow", never)
    monkeypatch.setattr(Outside, "written", lambda self: [])
    monkeypatch.setattr("os.sync", lambda: None)
    made, disks = [], (tmp_path / f"disks/{number}" for number in itertools.count())

    async def start(folder=root, notebook="nb.ipynb", clone_of=None, **arguments):
        chosen = settings.load(folder, arguments=arguments | ({"workspace": "copy"} if clone_of else {}))
        made.append(
            Kernel(chosen, folder, None if clone_of else folder / notebook, Home(tmp_path / "home"), disks)
        )
        return await (made[-1].branch_off(clone_of) if clone_of else made[-1].start())

    yield start
    for kernel in made:
        if hasattr(kernel, "guest"):
            await kernel.stop()
