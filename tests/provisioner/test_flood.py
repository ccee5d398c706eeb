"""A cell that never stops printing."""

import time

import psutil
import pytest
import zmq

from zeish_kernel.base.deadlines import patience

pytestmark = pytest.mark.full

MIB = 1 << 20
LOOP = "line = 'x' * 100_000\nwhile True: print(line)"


@pytest.mark.parametrize("stuck_client", [False, True], ids=["read", "one client has stopped reading"])
def test_an_endless_print_loop_is_bounded_and_can_be_interrupted(kernel, stuck_client):
    def receive():
        return kernel.client.get_iopub_msg(timeout=patience(60))

    kernel.run("kept = 42")
    relay = psutil.Process(kernel.pid)
    before = peak = relay.memory_info().rss
    with zmq.Context() as context, context.socket(zmq.SUB) as stuck:
        stuck.linger, stuck.rcvhwm = 0, 1
        if stuck_client:
            stuck.subscribe(b"")
            stuck.connect(f"tcp://127.0.0.1:{kernel.manager.iopub_port}")
        request, received, warned = kernel.send(LOOP), 0, False
        while not warned and received < 120 * MIB:
            text = receive()["content"].get("text", "")
            received, warned = received + len(text), "has stopped reading" in text
            peak = max(peak, relay.memory_info().rss)
        assert warned == stuck_client

        kernel.manager.interrupt_kernel()
        deadline = time.monotonic() + patience(60)
        while receive()["content"].get("execution_state") != "idle":
            assert time.monotonic() < deadline, "the loop goes on"
        peak = max(peak, relay.memory_info().rss)
    reply = kernel.client.get_shell_msg(timeout=patience(60))
    assert (reply["parent_header"]["msg_id"], reply["content"]["ename"]) == (request, "KeyboardInterrupt")
    assert peak - before < 80 * MIB
    assert kernel.value("kept") == 42
