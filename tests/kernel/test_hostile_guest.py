"""The relay against a real guest that lies: in its frames, its Jupyter messages and its magics' requests."""

import pytest

from zeish_kernel.base.deadlines import patience

STEAL_THE_LINK = """
import ctypes, glob, os
port = next(fd for fd in glob.glob('/proc/[0-9]*/fd/*') if os.path.exists(fd) and 'vport' in os.readlink(fd))
link = ctypes.CDLL(None).syscall(438, os.pidfd_open(int(port.split('/')[2])), int(port.split('/')[4]), 0)
"""


@pytest.mark.parametrize(
    "lie",
    [
        f"{STEAL_THE_LINK}import time; time.sleep(1); os.write(link, bytes([7]) + b'\\xff' * 40)",
        "get_ipython().kernel.iopub_socket.send_multipart([b'<IDS|MSG>', b'', b'[]', b'{', b'', b''])",
    ],
    ids=["oversized frame", "malformed message"],
)
def test_a_broken_protocol_stops_the_machine_and_says_so(kernel, lie):
    run = kernel.attempt(f"{lie}\nimport time; time.sleep(600)")
    assert "The guest sent" in run.error and "machine was stopped" in run.error
    assert kernel.manager.provisioner.process.wait(patience(60)) == 1


FUZZ = """
import random
from zeish_guest import local
rng = random.Random(0)
junk = [None, -1, 1 << 80, 1.5, float('inf'), True, '', '../../x', '\\ud800', '\\0', '%', 'x' * 5000, [], [1], [[]], {}]
ops = ['restore', 'remove', 'undo', 'autosnapshot', 'upload', 'download', 'fork', '__init__', '', None, 7]
ops += ['diff', 'recover']
fields = 'name steps mode path labels into jobs on collect keep code target timeout source to older names'.split()
answers = [
    local.call(local.MAGICS, {'op': rng.choice(ops), **{name: rng.choice(junk) for name in fields}})[0]
    for _ in range(150)
]
"""

ODD_MESSAGES = """
kernel = get_ipython().kernel
for kind in 'stream display_data execute_input execute_result error comm_open comm_msg comm_close other'.split():
    for value in junk[:4] + junk[5:8] + junk[9:]:
        content = dict.fromkeys('text name data metadata transient comm_id execution_count traceback'.split(), value)
        kernel.session.send(kernel.iopub_socket, kind, content, kernel.get_parent())
kernel.session.send(kernel.iopub_socket, 'status', {'execution_state': 'dead'}, {'msg_id': 'never asked'})
"""


def test_junk_in_requests_and_messages_is_refused_or_passed_on_harmlessly(kernel):
    kernel.run(FUZZ)
    assert kernel.value("sum('error' in answer for answer in answers)") > 130
    kernel.run(ODD_MESSAGES)
    kernel.run(f"%%fork\n{ODD_MESSAGES}1")
    assert kernel.value("forks[0].value") == 1
    assert not [message for message in kernel.heard if message["content"].get("execution_state") == "dead"]
