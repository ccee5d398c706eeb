"""An earlier release's clients work against today's server."""

import json
import uuid

import pytest
from server.running import Server


@pytest.fixture(scope="module")
def server(template, today):
    with Server(env=today.env) as server:
        today.assert_ran_in(server.process.pid)
        yield server


@pytest.mark.parametrize("program", ["sync_client", "async_client"])
def test_the_sdk(release, server, program, tmp_path):
    env = {**server.env, "ZEISH_HOME": str(tmp_path / "home")}
    passed = release.program(program, cwd=tmp_path, env=env).split()
    assert passed == ["code", "commands", "files", "snapshots_and_forks", "pause", "errors"]
    assert not (tmp_path / "home" / "machines").exists(), "the client ran its machines itself"


def test_the_relay(release, today, server, launch):
    kernel = launch(env={**release.env, **server.env, "MINE": "the-clients"}, envs="MINE")
    assert kernel.run("import os, time; x = 1; print(os.environ['MINE'])").stdout == "the-clients\n"
    assert kernel.attempt("1 / 0").reply["ename"] == "ZeroDivisionError"
    assert kernel.machines() == {}

    mark = uuid.uuid4().hex
    kernel.run(f"%snapshot base -m {mark}")
    listed = json.loads(today.zeish("snapshots", "--json", cwd=kernel.cwd, env={}))
    # The server has a name of its own for the scope, and `launch` needs that one to clean up.
    (kernel.settings["snapshot_scope"],) = (one["scope"] for one in listed if one["message"] == mark)
    for code in ("x = 2", "%restore base", "%snapshots rm base", "%%fork\nx + 10"):
        kernel.run(code)
    assert kernel.value("x, forks[0].value") == (1, 11)

    request = kernel.send("print('asleep', flush=True); [time.sleep(1) for _ in range(10_000)]")
    kernel.until_printed(request, "asleep")
    kernel.manager.interrupt_kernel()
    assert kernel.wait(request).reply["ename"] == "KeyboardInterrupt"

    kernel.run("open('/root/note', 'w').write('kept')")
    release.assert_ran_in(kernel.pid)
    kernel.restart()
    assert kernel.value("open('/root/note').read(), 'x' in dir()") == ("kept", False)
    release.assert_ran_in(kernel.pid)
