from datetime import UTC, datetime

import pytest
from server.running import until

from zeish_kernel import InvalidArgumentException, Sandbox, SandboxException
from zeish_kernel.errors import StoreFull
from zeish_kernel.sandboxes.log import MAX_TEXT, Log


def test_a_log_hides_variables_logins_and_tokens_wherever_they_are_cut():
    log = Log()
    log.hide(["Secret-One", "1"])
    log.add("command", "curl -H 'Authorization: Bearer abc.def' https://me:pw@x/1 $B two-2", {"B": "two-2"})
    log.add("code", "x" * (MAX_TEXT - 3) + "Secret-One and more")
    log.add("code", f"two-2 zeish_{'0' * 64}")
    for _ in range(2):
        log.add_traffic("refused", {"secret-one.example": 10.0})
    assert [entry.text for entry in log.entries] == [
        "[hidden].example",
        "curl -H 'Authorization: Bearer [hidden]' https://[hidden]@x/1 $B [hidden]",
        "x" * (MAX_TEXT - 3) + "[hidden]...",
        "[hidden] [hidden]",
    ]


def test_a_flood_of_refusals_pushes_nothing_else_out_of_a_log():
    log = Log()
    log.add("command", "scan")
    log.add_traffic("refused", {f"192.0.2.1:{port}": 2e9 for port in range(1000)})
    assert log.entries[0].text == "scan" and len(log.entries) == 201


@pytest.mark.full
def test_a_sandbox_pauses_at_its_timeout_wakes_for_a_request_and_keeps_its_log(where):
    began, lifecycle = datetime.now(UTC), {"on_timeout": "pause", "auto_resume": True}
    with Sandbox.create(envs={"TOKEN": "hush-hush"}, network="none", lifecycle=lifecycle, secure=True) as box:
        run = box.run_code("import pandas as pd; word = 'hush-hush'; pd.DataFrame({'a': [1.5, None]})")
        assert run.results[0].data == {"a": [1.5, None]} and not run.results[0].extra
        box.commands.run("getent hosts refused.example; true")
        assert box.get_metrics(start=began) and not box.get_metrics(end=began)

        Sandbox.set_timeout(box.sandbox_id, 0.1)
        until(lambda: Sandbox.get_info(box.sandbox_id).state == "paused")
        assert box.run_code("word").text == "'hush-hush'"
    logged = [(entry.kind, entry.text) for entry in box.get_logs()]
    assert "word = '[hidden]'" in logged[0][1] and ("refused", "refused.example") in logged
    assert [text for kind, text in logged if kind == "state"] == [
        "It was paused.",
        "It was woken.",
        "It has been killed.",
    ]


@pytest.mark.full
def test_a_failed_pause_at_the_timeout_is_tried_again_and_interrupts_no_later_cell(template, monkeypatch):
    def full(*args, **options):
        raise StoreFull("The disk is full.")

    monkeypatch.setattr("zeish_kernel.sandboxes.host._RETRY_SECONDS", 0.2)
    with Sandbox.create(timeout=0, lifecycle={"on_timeout": "pause", "auto_resume": True}) as box:
        with monkeypatch.context() as patch:
            patch.setattr("zeish_kernel.sandboxes.snapshots.draft_record", full)
            box.set_timeout(0.1)
            until(lambda: any("wasn't paused" in entry.text for entry in box.get_logs()))
            assert box.run_code("import time; time.sleep(3); x = 7; x").text == "7"
        until(lambda: box.get_info().state == "paused")
        assert box.run_code("x").text == "7"


@pytest.mark.full
def test_a_timeout_keeps_the_files_of_a_stuck_cell_without_its_memory(template):
    stuck = (
        "import signal, time; signal.signal(2, signal.SIG_IGN); open('kept', 'w').close(); print(flush=True)"
    )
    with Sandbox.create(timeout=0, lifecycle={"on_timeout": "pause", "keep_memory": False}) as box:
        with pytest.raises(SandboxException, match="paused"):
            box.run_code(f"{stuck}; time.sleep(9999)", timeout=0, on_stdout=lambda _: box.set_timeout(0.1))
        until(lambda: box.get_info().state == "paused")
        assert (
            box.connect().run_code("import os; os.path.exists('kept'), 'time' in dir()").text
            == "(True, False)"
        )


@pytest.mark.full
def test_a_pause_without_memory_wakes_by_a_boot(template):
    with pytest.raises(InvalidArgumentException, match="paused_retention"):
        Sandbox.create(lifecycle={"paused_retention": 60})
    with pytest.raises(InvalidArgumentException, match="auto_resume"):
        Sandbox.create(lifecycle={"auto_resume": True})
    with Sandbox.create(timeout=0) as box:
        box.run_code("x = 1; open('kept', 'w').write('kept')")
        assert box.pause(keep_memory=False)
        assert box.resume().run_code("'x' in dir(), open('kept').read()").text == "(False, 'kept')"
