"""What one sandbox or one client may take of a server."""

import base64
import contextlib
import json
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from server.running import KEY, Server, bearer, until

from zeish_kernel import CapacityException, Sandbox
from zeish_kernel.server.limits import Descriptors

pytestmark = pytest.mark.filterwarnings("ignore::zeish_kernel.EmulationWarning")
NONE = base64.b64encode(pickle.dumps(None)).decode()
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


def unread(server, method, path, secret=KEY, **body):
    """A request whose client reads only the status."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    text = json.dumps(body) if body else ""
    head = f"{method} /api/v1{path} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {secret}\r\n"
    client.sendall(f"{head}Content-Length: {len(text)}\r\n\r\n{text}".encode())
    return client, int(client.recv(12)[-3:])


def token_of(server, box):
    return server.http.post(f"/sandboxes/{box.sandbox_id}/token").json()["token"]


def starts(server):
    with contextlib.suppress(CapacityException), Sandbox.create(**server.access):
        return True


@pytest.mark.full
def test_output_counts_until_its_client_has_read_it_even_after_a_timeout_or_a_kill(template):
    flood = "import sys\nfor _ in range(60): sys.stdout.write('x' * (1 << 20)); sys.stdout.flush()"
    hold = "\nopen('/tmp/flooded', 'w'); import time; time.sleep(9999)"
    with Server() as server, contextlib.ExitStack() as clients:
        with Sandbox.create(timeout=0, **server.access) as box:
            path, code = f"/sandboxes/{box.sandbox_id}/code", flood + hold
            client, status = unread(server, "POST", path, token_of(server, box), code=code, timeout=45)
            assert status == 408 and box.files.exists("/tmp/flooded")
            assert "is not kept" in box.run_code(flood).logs.stderr[0]
            client.close()
            until(lambda: not box.run_code(flood).logs.stderr)
            for _ in range(2):
                path = f"/sandboxes/{box.sandbox_id}/map"
                client, status = unread(server, "POST", path, code=flood, items=[NONE])
                assert clients.enter_context(client) and status == 200
            path = f"/sandboxes/{box.sandbox_id}/code"
            clients.enter_context(unread(server, "POST", path, token_of(server, box), code=flood)[0])
        with pytest.raises(CapacityException, match="unread"):
            Sandbox.create(**server.access)
        clients.close()
        until(lambda: starts(server))


@pytest.mark.full
def test_listings_that_nobody_reads_are_bounded(template):
    with Server() as server, Sandbox.create(**server.access) as box, contextlib.ExitStack() as clients:
        box.run_code(
            "import os; os.makedirs(top := '/tmp/many' + 14 * ('/' + 'd' * 250))\n"
            "for number in range(3000): open(f'{top}/{number}', 'w').close()"
        )
        path = f"/sandboxes/{box.sandbox_id}/files?path=/tmp/many&depth=20"
        answers = [unread(server, "GET", path, token_of(server, box)) for _ in range(7)]
        assert all(clients.enter_context(client) for client, _ in answers)
        assert [status for _, status in answers] == [200] * 5 + [429] * 2
        assert box.run_code("6 * 7").text == "42" and len(box.files.list("/tmp/many")) == 1
        clients.close()
        assert len(box.files.list("/tmp/many", depth=20)) == 3014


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
        token = token_of(server, loud)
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
