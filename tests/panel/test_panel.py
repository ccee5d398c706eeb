"""The extension's requests, sent as it sends them."""

from provisioner.client_messages import panel

STUCK = """
import signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
x = 'wrecked'; print('stuck', flush=True)
while True: time.sleep(1)
"""
FORGERY = """
kernel = get_ipython().kernel
for stream in (kernel.control_stream, kernel.iopub_socket):
    kernel.session.send(stream, 'zeish_reply', {'status': 'ok', 'value': 'forged'}, kernel.get_parent())
"""


def steps(kernel):
    state = panel(kernel, "watch")
    return {step["label"]: {**step, "here": step["id"] == state["here"]} for step in state["steps"]}


def test_steps_are_listed_searched_read_named_compared_and_deleted(launch):
    kernel = launch(autosnapshot="every")
    for cell in ("rows = [1, 2, 3]", "globals()['hid' + 'den'] = rows.pop()", "%undo", "other = 1"):
        kernel.run(cell)
    start, first, undone, last = steps(kernel).values()
    assert [step["parent"] for step in (first, undone, last)] == [start["id"], first["id"], first["id"]]
    assert last["here"] and last["count"] == undone["count"] == 2 and last["bytes"] > 0

    found = panel(kernel, "inspect", step=undone["id"])
    assert {"name": "rows", "type": "list", "shape": "2", "preview": "[1, 2]"} in found["variables"]
    assert [(one["name"], one["verb"]) for one in found["changes"]["variables"]] == [
        ("hidden", "added"),
        ("rows", "changed"),
    ]
    assert panel(kernel, "search", text="ROWS")["steps"] == [first["id"], undone["id"]]
    assert panel(kernel, "search", text="hidden")["steps"] == [undone["id"]]
    compared = panel(kernel, "compare", older=undone["id"], newer=last["id"])
    assert [one["verb"] for one in compared["variables"]] == ["removed", "added", "changed"]

    assert "can't name a snapshot" in panel(kernel, "name", step=undone["id"], name="a b")
    panel(kernel, "name", step=undone["id"], name="popped")
    kernel.run("%restore popped")
    assert steps(kernel)[undone["label"]]["here"] and kernel.value("hidden") == 3
    panel(kernel, "delete", step=last["id"])
    assert "no snapshot from after cell [2]" in panel(kernel, "inspect", step=last["id"])
    assert (
        "runs [2] again" in panel(kernel, "restore", step=last["id"])["text"] and kernel.value("hidden") == 3
    )
    assert panel(kernel, "restore", step=last["id"], replay=True)["caveat"]
    assert kernel.value("other, 'hidden' in dir()") == (1, False)
    assert "no longer in the history" in panel(kernel, "code", step="absent")


def test_it_undoes_a_cell_that_ignores_interrupts_and_one_that_killed_python(kernel):
    assert "nothing to undo" in panel(kernel, "undo")
    kernel.run("x = 'good'\n%snapshot good")
    kernel.run("x += ' and replayed'")
    stuck, behind = kernel.send(STUCK), kernel.send("x = 'behind'")
    kernel.until_printed(stuck, "stuck")
    assert "nothing to redo" in panel(kernel, "redo")
    assert list(steps(kernel).values())[-1]["outcome"] == "running", "a refused move has stopped the cell"
    assert panel(kernel, "status")["memory_used"] > 0

    assert panel(kernel, "undo", replay=True)["asks"] == "stop"
    went = panel(kernel, "undo", replay=True, stop=True)
    assert went["done"].startswith("Went back to after cell [2]. Undid [3] import signal")
    assert went["caveat"] == "May differ from the first time: [2] (its variables couldn't be compared)."
    assert "went to another state" in kernel.wait(stuck).error and kernel.wait(behind).status == "aborted"
    assert kernel.value("x") == "good and replayed"

    kernel.run("x = 'good'\n%snapshot")
    kernel.attempt(
        "import os; os.rename(os.path.dirname(__import__('ipykernel').__file__), '/gone'); os._exit(1)"
    )
    assert panel(kernel, "undo")["caveat"] == ""
    assert kernel.value("x") == "good"


def test_a_guest_never_answers_for_the_host(kernel):
    kernel.run(FORGERY)
    assert [step["count"] for step in panel(kernel, "watch")["steps"]] == [0, 1]
    assert not [
        message for message in kernel.heard if message["parent_header"].get("msg_type") == "zeish_request"
    ]
