"""Uses the synchronous SDK against the server that the environment names."""

import uuid
from contextlib import ExitStack

from pytest import raises

import zeish_kernel as sdk
from zeish_kernel import Sandbox

OWNER = {"owner": uuid.uuid4().hex}


def code(box):
    heard = []
    run = box.run_code(
        "import sys; x = 1; print('out'); print('err', file=sys.stderr); x + 1",
        on_stdout=heard.append,
        on_stderr=heard.append,
        on_result=heard.append,
    )
    assert (run.text, "".join(run.logs.stdout), "".join(run.logs.stderr)) == ("2", "out\n", "err\n")
    assert "".join(one.line for one in heard if getattr(one, "error", None) is False) == "out\n"
    assert "".join(one.line for one in heard if getattr(one, "error", None)) == "err\n"
    assert [one.text for one in heard if isinstance(one, sdk.Result)] == ["2"]
    assert box.run_code("display({'text/html': '<b>a</b>'}, raw=True)").results[0].html == "<b>a</b>"
    assert box.run_code("1 / 0").error.name == "ZeroDivisionError"
    assert "".join(box.run_code("echo $GREETING", "bash").logs.stdout) == "hello\n"


def commands(box):
    heard = []
    assert (
        box.commands.run("echo $A; pwd", envs={"A": "1"}, cwd="/tmp", on_stdout=heard.append).exit_code == 0
    )
    assert "".join(heard) == "1\n/tmp\n"
    command = box.commands.run("cat", background=True, stdin=True)
    assert [one.pid for one in box.commands.list()] == [command.pid]
    command.send_stdin("typed")
    command.close_stdin()
    assert command.wait().stdout == "typed"
    assert box.commands.run("sleep 1000", background=True).kill()


def files(box):
    data = bytes(range(256)) * 4096
    assert box.files.write("a/data", data).size == len(data)
    assert box.files.read("a/data", "bytes") == b"".join(box.files.read("a/data", "stream")) == data
    box.files.rename("a/data", "a/moved")
    assert [(one.name, one.type) for one in box.files.list("a")] == [("moved", sdk.FileType.FILE)]
    box.files.remove("a")
    assert not box.files.exists("a")


def snapshots_and_forks(box):
    saved = box.create_snapshot("base")
    with ExitStack() as stack:
        stack.callback(Sandbox.delete_snapshot, saved.snapshot_id)
        assert [one.names for one in box.list_snapshots()] == [["base"]]
        box.run_code("x = 2")
        clone = stack.enter_context(box.fork()[0])
        box.restore("base")
        assert (box.run_code("x").text, clone.run_code("x").text) == ("1", "2")
        assert [run.text for run in box.map("x + item", [10])] == ["11"]


def pause(box):
    assert box.pause()
    (info,) = Sandbox.list(sdk.SandboxQuery(metadata=OWNER))
    assert (info.sandbox_id, info.state) == (box.sandbox_id, sdk.SandboxState.PAUSED)
    with raises(sdk.SandboxNotRunningException):
        box.run_code("x")
    assert Sandbox.connect(box.sandbox_id).run_code("x").text == "1"
    assert box.get_metrics()[0].cpu_count == 1


def errors(box):
    with raises(sdk.CommandExitException) as failed:
        box.commands.run("echo no >&2; exit 3")
    assert (failed.value.exit_code, failed.value.stderr) == (3, "no\n")
    with raises(sdk.TimeoutException):
        box.commands.run("sleep 1000", timeout=0.5)
    with raises(sdk.FileNotFoundException):
        box.files.read("absent")
    with raises(sdk.NotFoundException):
        box.restore("absent")
    with raises(sdk.InvalidArgumentException):
        box.create_snapshot("not a name")
    with raises(sdk.TemplateException):
        Sandbox.create("absent")
    with raises(sdk.SandboxNotFoundException):
        Sandbox.connect("0" * 20)
    with raises(sdk.AuthenticationException):
        Sandbox.create(api_key="not-the-servers-key")


with Sandbox.create(timeout=0, metadata=OWNER, envs={"GREETING": "hello"}) as box:
    for step in (code, commands, files, snapshots_and_forks, pause, errors):
        step(box)
        print(step.__name__)
assert not box.is_running()
