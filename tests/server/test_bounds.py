"""What one sandbox or one client may take of a server."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from server.running import KEY, Server, bearer, until

from zeish_kernel import Sandbox
from zeish_kernel.server.limits import Descriptors

pytestmark = pytest.mark.filterwarnings("ignore::zeish_kernel.EmulationWarning")
RAW = """
def display_raw(content):
    kernel = get_ipython().kernel
    message = kernel.session.msg("display_data", {}, parent=kernel.get_parent())
    kernel.session.send(kernel.iopub_socket, {**message, "content": content})
"""


@pytest.fixture(scope="module")
def server(template):
    with Server("--max-message", "4M") as server:
        yield server


def test_a_message_past_the_bound_is_dropped_unread_and_its_sandbox_goes_on(server):
    with Sandbox.create(magics=True, **server.access) as box:
        box.run_code(RAW)
        for heavy in ("b'[],' * 100_000 + b'0'", "b'\"%b\"' % (b'x' * (5 << 20))"):
            run = box.run_code(f'display_raw(b\'{{"data": {{"application/json": [%b]}}}}\' % ({heavy})); 7')
            assert "takes over 4 MiB was dropped" in "".join(run.logs.stderr) and run.text == "7"
        assert (
            len(box.run_code("display({'application/json': [[]] * 10_000}, raw=True)").results[0].json)
            == 10_000
        )
        run = box.run_code("%%fork 1\nbytes(5 << 20)")
        assert "--max-message" in box.run_code("print(forks[0].error)").logs.stdout[0], run
        box.run_code("open('/tmp/large', 'wb').write(bytes(9 << 20))")
        assert len(box.files.read("/tmp/large", "bytes")) == 9 << 20


@pytest.mark.full
def test_a_sandboxs_cells_share_one_bound_of_output_and_get_it_back(server):
    flood = "import sys\nfor _ in range(40): sys.stdout.write('x' * (1 << 20)); sys.stdout.flush()"
    with Sandbox.create(**server.access) as box, ThreadPoolExecutor() as pool:
        hold = "\nopen('/tmp/flooded', 'w')\nimport os, time\nwhile not os.path.exists('/tmp/go'): time.sleep(0.1)"
        first = pool.submit(box.run_code, flood + hold, context=box.create_code_context())
        until(lambda: box.files.exists("/tmp/flooded"))
        assert "is not kept" in box.run_code(flood).logs.stderr[0]
        box.files.write("/tmp/go", "")
        for whole in (first.result(), box.run_code(flood)):
            assert (sum(map(len, whole.logs.stdout)), whole.logs.stderr) == (40 << 20, [])


@pytest.mark.parametrize("path", ["/api/v1/sandboxes", "/sandboxes"])
@pytest.mark.parametrize(
    "body",
    [
        lambda: {f"k{number}": 1 for number in range(10**6)},
        lambda: {f"k{number}": 1 for number in range(20_000)},
        lambda: {"k" * 10**6: 1},
        lambda: {"settings": {"memory": "k" * 10**6}, "memoryMB": "k" * 10**6},
        lambda: {"settings": {"network": ["k" * 10**6]}},
        lambda: {"settings": {"network": ["a.example"] * 20_000}},
    ],
)
def test_a_huge_mistake_gets_a_short_answer(server, path, body):
    answer = server.http.post(server.url + path, content=json.dumps(body()), headers={"X-API-Key": KEY})
    assert answer.status_code == 400 and len(answer.content) < 5000


@pytest.mark.parametrize("limit", [256, 1024, 4096, 524288])
@pytest.mark.parametrize("machines", [1, 48, 1000])
def test_the_descriptors_add_up(limit, machines):
    shares = Descriptors.of(limit, machines)
    assert 1 <= shares.machines <= machines and 8 <= shares.connections <= 128
    assert 64 + shares.clients + shares.machines * (28 + shares.connections) <= limit


def test_the_soft_limit_of_open_files_is_raised(tmp_path):
    with Server(env={"ZEISH_HOME": str(tmp_path)}, prefix=["prlimit", "--nofile=256:4096"]) as server:
        assert psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_NOFILE) == (4096, 4096)


def test_with_few_descriptors_a_flood_of_connections_costs_only_its_sender(template, capfd):
    with contextlib.ExitStack() as stack:
        outside = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=512)).getsockname()[1]
        server = Server("--network", f"localhost:{outside}", prefix=["prlimit", "--nofile=256:256"])
        stack.enter_context(server)
        loud, louder = (stack.enter_context(Sandbox.create(timeout=0, **server.access)) for _ in range(2))
        code = (
            f"import socket; held = [socket.create_connection(('127.0.0.1', {outside})) for _ in range(125)]"
        )
        for box in (loud, louder):
            box.run_code(code)
        job = loud.commands.run("sleep 7777", background=True, timeout=0).pid
        token = server.http.post(f"/sandboxes/{loud.sandbox_id}/token").json()["token"]
        request = f"GET /api/v1/sandboxes/{loud.sandbox_id}/commands/{job} HTTP/1.1\r\nHost: a\r\n"
        address = "127.0.0.1", int(server.url.rpartition(":")[2])
        clients = [stack.enter_context(socket.create_connection(address, 600)) for _ in range(250)]
        for client in clients[:125]:  # the others say nothing
            client.sendall(f"{request}Authorization: {bearer(token)['Authorization']}\r\n\r\n".encode())
        statuses = [client.recv(12)[-3:] for client in clients[:125]]
        assert set(statuses) == {b"200", b"429"} and statuses.count(b"200") == 12
        assert louder.run_code("6 * 7").text == "42" and louder.pause() and louder.connect()
        with Sandbox.create(**server.access) as quiet:
            assert quiet.run_code("6 * 7").text == "42"
    said = capfd.readouterr().err
    assert "at most 4 machines" in said and "Too many open files" not in said and len(said) < 2000
