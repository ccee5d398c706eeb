import pytest

from zeish_kernel import settings
from zeish_kernel.base.home import Home
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.store import Store
from zeish_kernel.workspace.host_files import HostFiles
from zeish_kernel.workspace.layout import Layout


@pytest.fixture
def root(tmp_path):
    (tmp_path / "project/.git").mkdir(parents=True)
    (tmp_path / "outside").mkdir()
    return tmp_path / "project"


@pytest.fixture
async def host_files_of(root, tmp_path):
    made = []

    async def make(folder=root, notebook="nb.ipynb", **arguments):
        runtime = Runtime(store, settings.load(folder, arguments=arguments), folder, folder / notebook)
        made.append(HostFiles(runtime, Layout.of(runtime)))
        await made[-1].refresh()
        return made[-1]

    with Store(Home(tmp_path / "home"), lazy=True) as store:
        yield make
    for host_files in made:
        await host_files.close()
