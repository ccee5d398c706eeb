"""Faults that users of other sandboxes have reported."""

import os
import shlex
import socket
import subprocess
import sys

import pytest

from zeish_kernel import CommandExitException, Sandbox

IDS = "cat /etc/machine-id /proc/sys/kernel/random/boot_id"
AS_ANOTHER_USER = """
import os, socket, sys
os.setuid(54321)
try:
    print(socket.create_connection(("127.0.0.1", int(sys.argv[1]))).recv(9))
except ConnectionResetError:
    print(b"")
"""


@pytest.fixture(scope="module")
def box(place):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (place.env if place else {}).items():
            patch.setenv(name, value)
        with Sandbox.create(timeout=0) as box:
            yield box


def test_a_command_reads_the_profile_and_keeps_its_path(box):
    box.commands.run("echo 'export TOOL=here PATH=$PATH:/added' >> ~/.profile")
    said = box.commands.run("echo $TOOL $PATH $ZEISH_PATH", envs={"PATH": "/own:/usr/bin"}).stdout
    assert said == "here /own:/usr/bin:/added\n"


def test_output_just_after_the_shells_end_is_kept_and_a_daemon_doesnt_hold_the_call(box):
    assert box.commands.run("exec > >(sleep 1; tee log); echo last").stdout == "last\n"
    assert box.commands.run("(sleep 3600; echo late) & echo first").stdout == "first\n"


def test_every_call_takes_a_name_that_isnt_utf8_as_a_listing_gave_it(box):
    box.commands.run(r"mkdir -p $'odd/caf\xe9' && cd odd/caf* && echo one > $'\xff' && echo two > $'\xfe'")
    folder, two, one = box.files.list("odd", depth=2)
    assert [box.files.read(entry.path) for entry in (one, two)] == ["one\n", "two\n"]
    assert box.commands.run(f"cat {shlex.quote(one.name)}", cwd=folder.path).stdout == "one\n"
    assert box.files.rename(one.path, f"{one.path}2").name == f"{one.name}2"
    box.files.remove(two.path)
    assert box.commands.run("ls -b odd/caf*").stdout == "\\3772\n"


def test_each_sandbox_has_ids_of_its_own_and_keeps_them(box):
    own = box.commands.run(IDS).stdout.split()
    with Sandbox.create() as other, box.fork()[0] as clone:
        ids = [
            *own,
            *other.commands.run(IDS).stdout.split(),
            *(its := clone.commands.run(IDS).stdout.split()),
        ]
        assert len(set(ids)) == 6
        key = "import multiprocessing; bytes(multiprocessing.current_process().authkey)"
        assert box.run_code(key).text != other.run_code(key).text
        clone.pause()
        assert Sandbox.connect(clone.sandbox_id).commands.run(IDS).stdout.split() == its


@pytest.mark.parametrize(
    ("frame", "data"),
    [
        ("pd.DataFrame({'k': [*'aab'], 'v': [1, 2, 3]}).groupby('k').sum()", {"k": ["a", "b"], "v": [3, 3]}),
        (
            "pd.DataFrame([[1, 2, 3, 4]], columns=['a', 'a', 'a.1', 1])",
            {"a": [1], "a.2": [2], "a.1": [3], "1": [4]},
        ),
        ("pd.DataFrame({'index': [1e999, None]}, [7, 9])", {"index.1": [7, 9], "index": ["inf", None]}),
        (
            "pd.DataFrame({'v': [2**62 + 1]}, [['x'], [5]])",
            {"level_0": ["x"], "level_1": [5], "v": [2**62 + 1]},
        ),
        ("pd.DataFrame({'v': [1, 2]}, [False, True])", {"index": [False, True], "v": [1, 2]}),
    ],
)
def test_a_results_data_loses_nothing_of_its_frame(box, frame, data):
    assert list(box.run_code(f"import pandas as pd\n{frame}").results[0].data.items()) == list(data.items())


def test_a_refused_connection_names_the_setting(box):
    with pytest.raises(CommandExitException) as failed:
        box.commands.run("exec 3<>/dev/tcp/127.0.0.1/5432")
    assert "`network`" in failed.value.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_a_forwarded_port_admits_only_its_owner(box):
    box.run_code(
        "import socket, threading; server = socket.create_server(('', 8123))\n"
        "threading.Thread(target=lambda: server.accept()[0].sendall(b'hello')).start()"
    )
    port = box.forward_port(8123)
    assert (
        subprocess.check_output(
            [sys.executable, "-c", f"import encodings.idna\n{AS_ANOTHER_USER}", str(port)]
        )
        == b"b''\n"
    )
    with socket.create_connection(("127.0.0.1", port)) as own:
        assert own.recv(9) == b"hello"
