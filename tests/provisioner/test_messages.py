"""What a local ipykernel does for a frontend, done from a machine."""

import itertools
import os
from hashlib import sha256

import pytest
from provisioner.client_messages import control, send, until_idle

from zeish_kernel.base.deadlines import patience


def test_input_and_getpass(shared):
    request = shared.send(
        "import getpass\nanswers = input('Name: '), getpass.getpass('Key: ')", allow_stdin=True
    )
    for prompt, hidden, answer in (("Name: ", False, "Zoë"), ("Key: ", True, "s3cret")):
        asked = shared.client.get_stdin_msg(timeout=patience(60))
        assert asked["content"] == {"prompt": prompt, "password": hidden}
        assert asked["parent_header"]["msg_id"] == request
        shared.client.input(answer)
    assert shared.wait(request).status == "ok"
    assert shared.value("answers") == ("Zoë", "s3cret")
    assert "StdinNotImplementedError" in shared.attempt("input()", allow_stdin=False).error


def test_an_interrupt_ends_a_prompt(shared):
    request = shared.send("input()", allow_stdin=True)
    shared.client.get_stdin_msg(timeout=patience(60))
    shared.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in shared.wait(request).error


def test_completion_and_inspection(shared):
    shared.run("def frobnicate(depth):\n    'Turns the knob.'")
    assert "frobnicate" in shared.wait(shared.client.complete("frobn")).reply["matches"]
    assert "%snapshot" in shared.wait(shared.client.complete("%snaps")).reply["matches"]
    assert "Turns the knob." in shared.wait(shared.client.inspect("frobnicate")).reply["data"]["text/plain"]
    assert "Turns the knob." in shared.run("frobnicate?").reply["payload"][0]["data"]["text/plain"]


def test_rich_display_and_updates(shared):
    run = shared.run(
        "from IPython.display import HTML, clear_output\n"
        "handle = display(HTML('<b>one</b>'), display_id=True)\n"
        "handle.update(HTML('<b>two</b>'))\n"
        "clear_output(wait=True)"
    )
    (first,), (second,) = run.of("display_data"), run.of("update_display_data")
    assert (first["data"]["text/html"], second["data"]["text/html"]) == ("<b>one</b>", "<b>two</b>")
    assert first["transient"]["display_id"] == second["transient"]["display_id"]
    assert run.of("clear_output") == [{"wait": True}]
    (plot,) = shared.run("import matplotlib.pyplot as plt\nplt.figure(figsize=(1, 1)).gca();").of(
        "display_data"
    )
    assert plot["data"]["image/png"].startswith("iVBOR")


def test_text_that_is_no_unicode_arrives_and_costs_nothing(shared):
    shared.run("import os; kept = 1; os.mkdir('/tmp/odd'); open(b'/tmp/odd/caf\\xe9', 'w').close()")
    assert shared.run("print(*os.listdir('/tmp/odd'))").stdout == "caf\ufffd\n"
    assert shared.run("print('a\\ud83db')").stdout == "a?b\n"
    assert shared.attempt("raise ValueError('a\\ud83d\\udce9')").error.startswith("ValueError: a?")
    run = shared.run("display({'text/html': '<b>\\udce9</b>', 'text/plain': '\\ud83d'}, raw=True)")
    assert run.shown == "?"
    assert shared.wait(shared.client.complete("open('/tmp/odd/c")).reply["matches"]
    assert "caf?" in shared.run("open(b'caf\\xe9', 'w').close()").stderr
    assert shared.value("kept") == 1


@pytest.mark.parametrize(
    "code",
    [
        "sys.stdout = open('/tmp/log', 'w'); sys.stdout.close()",
        "with open('/tmp/log', 'w') as sys.stderr: pass\n1",
        "sys.stdout = open('/dev/full', 'w'); print(1)",
        "sys.stdout = sys.stderr = object()",
        "del sys.stdout",
        "sys.stdout.close(); sys.stderr.close()",
    ],
)
def test_a_broken_stream_costs_no_reply(shared, code):
    run = shared.attempt(f"import sys\n{code}")
    assert run.status == ("error" if code.startswith("del") else "ok"), "IPython itself fails without one"
    run = shared.run("print('out'); print('err', file=sys.stderr)")
    assert (run.stdout, run.stderr) == ("out\n", "err\n")


def test_every_request_is_answered_whatever_a_cell_has_broken(shared):
    shared.run("import sys, threading; closed = open('/tmp/log', 'w'); closed.close()")
    run = shared.attempt("sys.stdout = closed; 1 / 0")
    assert run.error.startswith("ZeroDivisionError") and "sys.stdout can't be used" in run.stderr

    shared.run("log = sys.stdout = open('/tmp/log', 'w'); threading.Timer(0.2, log.close).start()")
    shared.wait(shared.client.complete("pri"))
    assert control(shared, "kernel_info_request")["status"] == "ok"
    shared.run("log.close()")

    run = shared.attempt("get_ipython().payload_manager.write_payload({'source': 'x', 'value': object()})")
    assert "couldn't make its reply" in run.error and run.of("error")
    assert shared.run("print(1)").stdout == "1\n"


def test_top_level_await(shared):
    run = shared.run("import asyncio\nawait asyncio.sleep(0.01, 'woke')")
    assert run.of("execute_result")[0]["data"]["text/plain"] == "'woke'"


def test_tqdm_as_text_and_as_a_widget(shared):
    assert "3/3" in shared.run("import tqdm\nfor _ in tqdm.tqdm(range(3)): pass").stderr
    run = shared.run("import tqdm.auto\nfor _ in tqdm.auto.tqdm(range(3)): pass")
    assert "application/vnd.jupyter.widget-view+json" in run.of("display_data")[0]["data"]
    assert any("3/3" in str(update["data"]["state"].get("value")) for update in run.of("comm_msg"))


def test_a_widget_carries_binary_buffers(shared):
    run = shared.run("import ipywidgets\nimage = ipywidgets.Image(value=bytes(range(256)))")
    opened = [message for message in run.messages if message["msg_type"] == "comm_open"][-1]
    assert bytes(opened["buffers"][0]) == bytes(range(256))
    data = {"method": "update", "state": {}, "buffer_paths": [["value"]]}
    content = {"comm_id": opened["content"]["comm_id"], "data": data}
    until_idle(shared, send(shared, "comm_msg", content, buffers=[b"\0\xff\0"]))
    assert shared.value("bytes(image.value)") == b"\0\xff\0"


def test_a_20_mb_comm_buffer_goes_both_ways(shared):
    shared.run(
        "import comm, hashlib\n"
        "def mirror(channel, opening):\n"
        "    sent = opening['buffers'][0]\n"
        "    channel.send({'digest': hashlib.sha256(sent).hexdigest()}, buffers=[sent])\n"
        "comm.get_comm_manager().register_target('mirror', mirror)"
    )
    sent = os.urandom(20_000_000)
    request = send(
        shared, "comm_open", {"comm_id": "big", "target_name": "mirror", "data": {}}, buffers=[sent]
    )
    (back,) = [message for message in until_idle(shared, request) if message["msg_type"] == "comm_msg"]
    digest = sha256(sent).hexdigest()
    assert back["content"]["data"]["digest"] == sha256(back["buffers"][0]).hexdigest() == digest


def test_megabytes_of_output_arrive_in_order_then_idle(shared):
    run = shared.run("for n in range(8000): print(f'{n:0999}')")
    assert [int(line) for line in run.stdout.splitlines()] == list(range(8000))
    assert run.messages[-1]["content"] == {"execution_state": "idle"}
    shared.run("pass")
    assert len(shared.wait(run.messages[0]["parent_header"]["msg_id"]).messages) == len(run.messages)


def test_several_clients_share_output_and_get_their_own_replies(shared):
    from jupyter_client import BlockingKernelClient

    other = BlockingKernelClient(connection_file=shared.manager.connection_file)
    other.load_connection_file()
    other.start_channels()
    try:
        other.wait_for_ready(timeout=patience(60))
        theirs = other.execute("word = input(); print(word)", allow_stdin=True)
        other.get_stdin_msg(timeout=patience(60))  # two clients' requests may arrive in either order
        ours = shared.send("print(word * 2)")
        other.input("ha")
        assert shared.wait(ours).stdout == "haha\n"
        shared.until_printed(theirs, "ha")
        replies = iter(lambda: other.get_shell_msg(timeout=patience(60))["parent_header"]["msg_id"], theirs)
        assert ours not in list(replies)
        assert not shared.client.stdin_channel.msg_ready()
    finally:
        other.stop_channels()


@pytest.mark.full
def test_the_debugger_stops_at_a_breakpoint_and_shows_variables(kernel):
    numbers = itertools.count(1)

    def debug(command, **arguments):
        request = {"type": "request", "seq": next(numbers), "command": command, "arguments": arguments}
        reply = control(kernel, "debug_request", request)
        assert reply["success"], reply
        return reply.get("body")

    assert "debugger" in kernel.wait(kernel.client.kernel_info()).reply["supported_features"]
    debug("initialize", clientID="test", adapterID="", pathFormat="path", linesStartAt1=True)
    debug("attach")
    code = "def double(n):\n    twice = n * 2\n    return twice\nprint(double(21))"
    source = {"path": debug("dumpCell", code=code)["sourcePath"]}
    debug("setBreakpoints", source=source, breakpoints=[{"line": 3}], sourceModified=False)
    debug("configurationDone")
    request = kernel.send(code)
    thread = kernel.until(lambda m: m["content"].get("event") == "stopped")["content"]["body"]["threadId"]
    frame = debug("stackTrace", threadId=thread)["stackFrames"][0]
    assert (frame["name"], frame["line"]) == ("double", 3)
    scope = debug("scopes", frameId=frame["id"])["scopes"][0]
    variables = debug("variables", variablesReference=scope["variablesReference"])["variables"]
    assert {variable["name"]: variable["value"] for variable in variables} == {"n": "21", "twice": "42"}
    debug("continue", threadId=thread)
    assert kernel.wait(request).stdout == "42\n"
