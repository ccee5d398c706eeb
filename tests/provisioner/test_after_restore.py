"""A frontend keeps its widgets and subshells when the machine behind them is replaced."""

from provisioner.client_messages import control, send, until_idle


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
        content = {"code": "gate.set(); print('opened')", "silent": False}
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
