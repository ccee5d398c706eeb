"""E2B's Python clients. These use the default image; test_interpreter.py has what needs E2B's default template."""

import asyncio
import io
import os
import threading
import urllib.request

import e2b
import pytest
from e2b_code_interpreter import AsyncSandbox, Sandbox
from server.running import until

pytestmark = pytest.mark.usefixtures("e2b_env")


@pytest.fixture
def box(e2b_env):
    with Sandbox.create(
        "default", timeout=900, envs={"KEPT": "kept value"}, metadata={"a b": "c&d=e"}
    ) as box:
        yield box


def test_cells_contexts_and_timeouts(box):
    heard = []
    run = box.run_code(
        "import os; x = 1; print(os.environ['ONE']); 'hi'", envs={"ONE": "1"}, on_stdout=heard.append
    )
    assert (run.text, [*map(str, heard)], run.execution_count) == ("hi", ["1\n"], 1)
    assert box.run_code("{'x': [x, float('nan')]}").results[0].json == {"x": [1, None]}
    assert box.run_code("1 / 0").error.name == "ZeroDivisionError"
    assert box.run_code("echo $KEPT", language="bash").logs.stdout == ["kept value\n"]
    with pytest.raises(e2b.SandboxException, match="No kernel here runs 'r'"):
        box.run_code("1", language="r")
    with pytest.raises(e2b.TimeoutException):
        box.run_code("import time; time.sleep(10**4)", timeout=5)
    assert box.run_code("x").text == "1"

    other = box.create_code_context(cwd="/tmp")
    assert [one.id for one in box.list_code_contexts()] == ["default", other.id]
    assert box.run_code("import os; os.getcwd(), 'x' in dir()", context=other).text == "('/tmp', False)"
    box.remove_code_context(other)
    with pytest.raises(e2b.NotFoundException):
        box.run_code("1", context=other)

    with pytest.raises(e2b.TimeoutException, match="was killed"):
        box.run_code(
            "print(flush=True); time.sleep(10**4)",
            on_stdout=lambda _: threading.Thread(target=box.kill).start(),
        )
    assert not box.is_running() and not box.kill()


def test_commands_and_terminals(box):
    with pytest.raises(e2b.CommandExitException) as failure:
        box.commands.run("echo $KEPT $ONE; echo no >&2; exit 3", envs={"ONE": "1"})
    assert (failure.value.stdout, failure.value.stderr, failure.value.exit_code) == (
        "kept value 1\n",
        "no\n",
        3,
    )
    with pytest.raises(e2b.TimeoutException):
        box.commands.run("sleep 7777", timeout=3)
    until(lambda: not box.commands.list())

    cat = box.commands.run("cat", background=True, stdin=True, timeout=0)
    cat.disconnect()
    again = box.commands.connect(cat.pid, timeout=0)
    box.commands.stream_input(cat.pid, ["a", b"\xc3", b"\xa9"])
    box.commands.close_stdin(cat.pid)
    assert again.wait().stdout == "aé"
    assert not box.commands.kill(cat.pid)

    terminal, shown = box.pty.create(e2b.PtySize(rows=24, cols=80), timeout=0), []
    box.pty.resize(terminal.pid, e2b.PtySize(rows=30, cols=100))
    box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    terminal.wait(on_pty=shown.append)
    assert b"30 100" in b"".join(shown)


def test_files_in_every_form_of_upload(box):
    data = os.urandom(3 << 20) + b"\r\n--"
    forms = [{}, {"use_octet_stream": True}, {"gzip": True}]
    for number, options in enumerate(forms):
        written = box.files.write(
            f"/tmp/d/{number}", io.BytesIO(data), metadata={"form": str(number)}, **options
        )
        assert written.metadata == {"form": str(number)} and box.files.read(written.path, "bytes") == data
    names = ["/tmp/d/é ;x", "/tmp/d/empty"]
    box.files.write_files([{"path": names[0], "data": "one"}, {"path": names[1], "data": ""}])
    assert [box.files.read(name) for name in names] == ["one", ""]

    box.files.write("here", "where cells start")
    assert (
        box.run_code("open('here').read()").text == box.commands.run("cat here").stdout == "where cells start"
    )
    assert box.files.write("here", "x", user="root").path == "/root/here"
    box.commands.run("ln -s 1 /tmp/d/link")
    link = box.files.get_info("/tmp/d/link")
    assert (link.type, link.symlink_target_type, link.symlink_target) == (
        e2b.FileType.SYMLINK,
        e2b.FileType.FILE,
        "/tmp/d/1",
    )
    assert box.files.rename("/tmp/d/0", "/tmp/d/moved").metadata == {"form": "0"}
    assert len(box.files.list("/tmp/d")) == 6 and not box.files.make_dir("/tmp/d")
    with pytest.raises(e2b.FileNotFoundException):
        box.files.read("/tmp/d/0")
    with pytest.raises(e2b.InvalidArgumentException, match="empty"):
        box.files.remove("")
    with urllib.request.urlopen(box.download_url(names[0], use_signature_expiration=600)) as answer:
        assert answer.read() == b"one"


async def test_the_asynchronous_client_hears_of_changes_as_they_come(box):
    same, events = await AsyncSandbox.connect(box.sandbox_id), asyncio.Queue()
    watcher = await same.files.watch_dir("/tmp", events.put_nowait, recursive=True, timeout=0)
    await same.commands.run("mkdir -p /tmp/a/b && echo x > /tmp/a/b/c")
    while ((event := await events.get()).name, event.type.value) != ("a/b/c", "write"):
        assert event.name in ("a", "a/b", "a/b/c")
    await watcher.stop()


def test_listing_forks_snapshots_pauses_and_metrics(box):
    box.run_code("x = 1")
    (clone,) = box.fork()
    pages = Sandbox.list(e2b.SandboxQuery(metadata={"a b": "c&d=e"}), limit=1)
    assert [pages.next_items()[0].sandbox_id for _ in range(2)] == [clone.sandbox_id, box.sandbox_id]
    assert not pages.has_next and clone.run_code("x").text == "1"
    clone.kill()

    saved = box.create_snapshot(name := f"saved-{box.sandbox_id}")
    with Sandbox.create(name) as copy:
        assert copy.run_code("x").text == "1"
    assert Sandbox.delete_snapshot(saved.snapshot_id) and not Sandbox.delete_snapshot(saved.snapshot_id)

    assert box.get_metrics()[0].mem_total > 1 << 30
    assert box.pause() and not box.pause() and not box.is_running()
    assert box.connect().run_code("x").text == "1"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"network": {"deny_out": ["192.0.2.1"]}}, "Single addresses"),
        ({"network": {"allow_out": ["10.1.0.0/16"]}}, "doesn't admit '10.1.0.0/16'"),
        ({"network": {"mask_request_host": "x"}}, "maskRequestHost"),
        ({"lifecycle": {"paused_retention": 60}}, "pausedRetentionSeconds"),
        ({"memory_mb": 1 << 19}, "`memory` up to"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(options, named):
    with pytest.raises(e2b.SandboxException, match=named):
        Sandbox.create("default", **options)
