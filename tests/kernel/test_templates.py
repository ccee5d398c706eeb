"""A template that is built again, in a home where nothing else collects."""

import shutil
import socket

import pytest
from own_home import copy_home
from server.running import until

from zeish_kernel import Sandbox
from zeish_kernel.kernel import preload
from zeish_kernel.store.store import Store

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore::zeish_kernel.EmulationWarning")]

# It stands for a preloaded module that uses the network as it is imported.
IMPORT = """
import socket, sys, types
torch = sys.modules['torch'] = types.ModuleType('torch')
torch.connects = lambda: socket.socket().connect_ex(('127.0.0.1', {})) == 0
torch.connected = torch.connects()
"""


@pytest.fixture(scope="module")
def own(home, template, tmp_path_factory):
    own = copy_home(home, template.id, tmp_path_factory.mktemp("templates") / "home")
    yield own
    shutil.rmtree(own.path)


@pytest.fixture(scope="module")
def box(own, template):
    """Its start finds that the template no longer loads, as after an upgrade of the host."""
    state = Store.state
    with pytest.MonkeyPatch.context() as patch, socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        patch.setenv("ZEISH_HOME", str(own.path))
        patch.setattr(preload, "in_every_kernel", lambda runtime: ())  # it would double the build's time
        patch.setattr(preload, "warm_up_cells", lambda wanted: [("a test", IMPORT.format(port))])
        patch.setattr(
            Store, "state", lambda self, node: b"?" if node.id == template.id else state(self, node)
        )
        with Sandbox.create(timeout=0, network=[f"127.0.0.1:{port}"]) as box:
            yield box


def nodes(home):
    with Store(home) as store:
        return {node for (node,) in store.db.connection.execute("SELECT id FROM nodes")}


def test_one_that_no_longer_loads_is_replaced_and_collected(own, box, template):
    assert box.run_code("6 * 7").text == "42"
    until(lambda: template.id not in nodes(own))


def test_it_has_none_of_its_first_users_network_rights(box):
    assert box.run_code("torch.connected, torch.connects()").text == "(False, True)"


def test_a_sandbox_that_only_forks_collects_what_its_ended_clones_rested_on(own, box):
    before = nodes(own)
    box.fork()[0].kill()
    (first,) = nodes(own) - before
    for _ in range(2):  # the parent holds its last snapshot, and its origin
        box.fork()[0].kill()
    until(lambda: first not in nodes(own))
