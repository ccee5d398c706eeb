"""A frontend keeps its widgets, subshells and breakpoints when the machine behind them is replaced."""

import itertools

import pytest
from provisioner.client_messages import control, send, until_idle

pytestmark = pytest.mark.full


def test_a_slider_works_both_ways_around_a_snapshot_and_a_restore(kernel):
    kernel.run("import ipywidgets\nslider = ipywidgets.IntSlider(1)")
    comm = kernel.value("slider.model_id")
    subshell = None

    def told(messages):
        updates = (m["content"] for m in messages if m["msg_type"] == "comm_msg")
        return [update["data"]["state"].get("value") for update in updates if update["comm_id"] == comm]

    def both_ways(number):
        data = {"method": "update", "state": {"value": number}, "buffer_paths": []}
        until_idle(kernel, send(kernel, "comm_msg", {"comm_id": comm, "data": data}, subshell=subshell))
        assert kernel.value("slider.value") == number
        assert told(kernel.run("slider.value += 1").messages) == [number + 1]

    both_ways(10)
    kernel.run("%snapshot eleven")
    # JupyterLab sends widgets' messages on a subshell, and this one isn't in the snapshot.
    subshell = control(kernel, "create_subshell_request")["subshell_id"]
    both_ways(20)
    kernel.run("later = ipywidgets.Button()")
    later, before = kernel.value("later.model_id"), len(kernel.heard)

    kernel.run("%restore eleven")
    kernel.until(lambda m: m["msg_type"] == "comm_close" and m["content"]["comm_id"] == later)
    kernel.until(lambda m: told(kernel.heard[before:]) == [11])
    both_ways(30)


def test_subshells_run_beside_a_busy_cell_before_and_after_a_restore(kernel):
    def beside_a_busy_cell(subshell):
        busy = kernel.send("gate.clear(); print('waiting', flush=True); gate.wait()")
        kernel.until_printed(busy, "waiting")
        # It prints first: IPython's output history can fail a print while another shell records a result.
        content = {"code": "print('opened'); gate.set()", "silent": False}
        run = kernel.wait(send(kernel, "execute_request", content, subshell=subshell))
        assert run.stdout == "opened\n"
        assert {message["parent_header"]["subshell_id"] for message in run.messages} == {subshell}
        assert kernel.wait(busy).status == "ok"

    kernel.run("import threading; gate = threading.Event()")
    kept, deleted = (control(kernel, "create_subshell_request")["subshell_id"] for _ in range(2))
    beside_a_busy_cell(kept)
    kernel.run("%snapshot two")
    assert control(kernel, "delete_subshell_request", {"subshell_id": deleted})["status"] == "ok"
    newer = [control(kernel, "create_subshell_request")["subshell_id"] for _ in range(2)]

    kernel.run("%restore two")
    assert set(control(kernel, "list_subshell_request")["subshell_id"]) == {kept, *newer}
    for subshell in (kept, *newer):
        beside_a_busy_cell(subshell)


def test_only_the_breakpoints_that_the_client_has_set_hold_and_none_in_a_clone(kernel):
    numbers = itertools.count(1, 2)
    cell = "def double(n):\n    return n * 2\nprint(double(21))"

    def debug(command, **arguments):
        request = {"type": "request", "seq": next(numbers), "command": command, "arguments": arguments}
        reply = control(kernel, "debug_request", request)
        assert reply["success"], reply
        return reply.get("body")

    def break_at(*lines):
        source = {"path": debug("dumpCell", code=cell)["sourcePath"]}
        debug("setBreakpoints", source=source, breakpoints=[{"line": line} for line in lines])
        debug("configurationDone")

    def stops():
        kernel.heard.clear()
        request = kernel.send(cell)
        first = kernel.until(
            lambda m: m["content"].get("event") == "stopped" or m["content"].get("text") == "42\n"
        )
        if stopped := first["msg_type"] == "debug_event":
            debug("continue", threadId=first["content"]["body"]["threadId"])
        assert kernel.wait(request).stdout == "42\n"
        return stopped

    kernel.run("%snapshot before-the-debugger")
    debug("initialize", clientID="test", adapterID="", pathFormat="path", linesStartAt1=True)
    debug("attach")
    break_at(2)
    kernel.run("%restore before-the-debugger")
    assert stops()
    kernel.run("%snapshot with-a-breakpoint")
    kernel.run("%%fork\ndouble(2)")
    assert kernel.value("forks[0].value") == 4
    break_at()
    kernel.run("%restore with-a-breakpoint")
    assert not stops()
    debug("disconnect", restart=False, terminateDebuggee=False)
    kernel.run("%restore with-a-breakpoint")
    assert not debug("debugInfo")["isStarted"] and not stops()
