"""`zeish shell`, `exec`, `logs` and `kill`."""

import json
import os
import signal
import subprocess

import pexpect
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from provisioner.client_messages import panel
from server.running import ZEISH, Server, until

from zeish_kernel import Sandbox
from zeish_kernel.base.deadlines import patience
from zeish_kernel.cli.escapes import Drawing

pytestmark = pytest.mark.filterwarnings("ignore:This sandbox runs under")


def zeish(*words, env=None, input=b""):
    argv, env = [*ZEISH, *map(str, words)], {**os.environ, **(env or {})}
    return subprocess.run(argv, capture_output=True, input=input, env=env, timeout=patience(120))


def terminal(*argv):
    return pexpect.spawn(argv[0], [*map(str, argv[1:])], timeout=patience(60), dimensions=(30, 100))


def says(shell, line, answer):
    shell.sendline(line)
    shell.expect_exact(answer)


def test_a_notebooks_shell_survives_a_snapshot_and_says_when_a_restore_ends_it(launch, tmp_path):
    kernel, notebook = launch(notebook="a b.ipynb"), tmp_path / "project" / "a b.ipynb"
    kernel.run("open('/tmp/mark', 'w').write('from a cell')")
    done = zeish(
        "exec",
        notebook,
        "--",
        "sh",
        "-c",
        "cat /tmp/mark - | tee out.txt; echo no >&2; exit 3",
        input=b"\xff",
    )
    assert (done.returncode, done.stdout, done.stderr[:3]) == (3, b"from a cell\xff", b"no\n")
    assert (kernel.cwd / "out.txt").read_bytes() == done.stdout

    shell = terminal(*ZEISH, "shell", kernel.machine()[:8])
    says(shell, "word=kept; stty size", "30 100")
    kernel.run("%snapshot open")
    shell.setwinsize(40, 90)
    says(
        shell, "until stty size | grep -q 40; do sleep 0.1; done; printf '\\e]52;c;eA==\\a%s!' $word", "kept!"
    )
    assert b"\x1b]" not in shell.before
    kernel.run("%restore open")
    shell.expect_exact("The machine was restored")
    shell.expect(pexpect.EOF)
    assert shell.wait() == 1
    assert zeish("exec", notebook, "pgrep", "-x", "bash").stdout == b""

    log = json.loads(zeish("logs", notebook, "--json").stdout)
    assert [entry["kind"] for entry in log[:2]] == ["code", "command"] and "/tmp/mark" in log[0]["text"]
    assert zeish("kill", notebook).returncode == 0
    until(lambda: not kernel.manager.is_alive())
    assert b"No kernel or sandbox runs as" in zeish("shell", notebook).stderr


@pytest.mark.full
def test_a_sleeping_kernel_is_listed_and_wakes_and_a_signal_reaches_its_command(launch):
    kernel = launch(notebook="sleepy.ipynb", hibernate_after="1s")
    kernel.run("x = 1")
    until(lambda: not kernel.machines() and panel(kernel, "status")["asleep"])
    (row,) = [one for one in json.loads(zeish("ps", "--json").stdout) if one["pid"] == kernel.pid]
    assert row["role"] == "asleep"
    argv = [*ZEISH, "exec", row["id"][:8], "--", "sh", "-c", "echo up; sleep 3; echo still; sleep 999"]
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        assert [process.stdout.readline() for _ in range(2)] == [b"up\n", b"still\n"]
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert kernel.value("x") == 1


@pytest.mark.full
def test_sandboxes_are_reached_in_a_program_paused_and_on_a_server(template, launch):
    box = Sandbox.create(timeout=0)
    assert zeish("exec", box.sandbox_id[:6], "echo", "here").stdout == b"here\n"
    box.pause()
    assert b"is paused" in zeish("exec", box.sandbox_id, "true").stderr
    assert b"echo here" in zeish("logs", box.sandbox_id).stdout
    assert zeish("kill", box.sandbox_id).returncode == 0 and not box.kill()
    assert zeish("kill", box.sandbox_id).returncode == 1
    with Server() as server:
        box, elsewhere = (
            Sandbox.create(**server.access),
            {**server.env, "ZEISH_HOME": str(launch().cwd / "home")},
        )
        for env in (elsewhere, {}):
            assert zeish("exec", box.sandbox_id, "cat", env=env, input=b"in").stdout == b"in"
        assert zeish("kill", box.sandbox_id, env=elsewhere).returncode == 0 and not box.is_running()

        kernel = launch(env=elsewhere, notebook="remote.ipynb")
        kernel.run("open('/tmp/mark', 'w').write('remote')")
        shell = terminal("sh", "-c", panel(kernel, "terminal")["line"])
        says(shell, "echo $(cat /tmp/mark)!", "remote!")
        kernel.run("%snapshot s")
        kernel.run("%restore s")
        shell.expect_exact("Press Enter")
        shell.sendline("")
        shell.expect_exact("# ")
        shell.sendline("exit 4")
        shell.expect(pexpect.EOF)
        assert shell.wait() == 4
        assert zeish("kill", kernel.cwd / "remote.ipynb", env=elsewhere).returncode == 0
        until(lambda: not kernel.manager.is_alive())


PARTS = ["\x1b", "]", "52;c;x", "\x07", "\\", "[", "21t", "1m", "P", "\x9d", "é", "(B", "\n"]


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PARTS)).map("".join), st.integers(1, 5))
def test_a_guest_can_only_draw_however_its_output_is_cut(text, size):
    data, screen = text.encode(), Drawing()
    shown = b"".join(screen(data[at : at + size]) for at in range(0, len(data), size)).decode()
    assert not [order for order in ("\x1b]", "\x1bP", "\x9d", "\x1b[21t", "\x1b\x1b") if order in shown]
    assert shown == Drawing()(data).decode()


def test_drawing_passes_as_it_is():
    data = "\x1b[?1049h\x1b[1;31mé\x1b(B\x1b[m\x1b7\r\n\a".encode()
    assert Drawing()(data) == data
