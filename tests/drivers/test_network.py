"""The link's listeners and the tap, on whichever driver ZEISH_VMM names. tests/network has the policy's tests."""

import socket

import pytest
from network import world

# Only the filter behind the tap answers for the gateway, and it answers with a refusal.
TRY = """
import socket
def attempt():
    with socket.create_connection(("127.0.0.1", {port})) as host, socket.socket() as gateway:
        host.sendall(b"hi")
        return host.recv(2), gateway.connect_ex(("198.19.254.129", 81))
"""


class Loopback(world.Server):
    address_family = socket.AF_INET


@pytest.mark.core
@pytest.mark.usefixtures("tap")
def test_a_listed_port_and_the_filter_answer_after_a_restore_and_in_a_clone(launch):
    with world.serve(Loopback(("127.0.0.1", 0), world.Echo)) as server:
        port = server.server_address[1]
        kernel = launch(network=f"localhost:{port}")
        kernel.run(TRY.format(port=port))
        assert kernel.value("attempt()") == (b"hi", 111)
        assert "198.19.254.129:81" in kernel.run("%vm").shown
        kernel.run("%snapshot used")
        kernel.run("%restore used")
        kernel.run("%%fork\nattempt()")
        assert kernel.value("attempt(), forks[0].value") == ((b"hi", 111),) * 2
        server.shutdown()
