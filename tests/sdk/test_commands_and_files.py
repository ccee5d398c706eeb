import hashlib
import os
import socket

import psutil
import pytest
from server.running import until

from zeish_kernel import (
    CommandExitException,
    FileNotFoundException,
    FileType,
    InvalidArgumentException,
    NotFoundException,
    TimeoutException,
)
from zeish_kernel.base.deadlines import patience

MIB = 1 << 20
LARGE = int(os.environ.get("ZEISH_TEST_FILE_MIB", "96"))


def test_commands(box):
    run, heard = box.commands.run, []
    done = run("echo $A é; pwd; echo no >&2", envs={"A": "a b"}, cwd="/tmp", on_stdout=heard.append)
    assert (done.stdout, done.stderr, done.exit_code) == ("a b é\n/tmp\n", "no\n", 0)
    assert "".join(heard) == done.stdout
    assert run("id -un", user="nobody").stdout == "nobody\n"
    assert run("head -c 6000000 /dev/zero", timeout=0).stdout.count("\0") == 6_000_000
    assert run("sleep 1000 & echo left").stdout == "left\n"
    with pytest.raises(CommandExitException) as failure:
        run("echo why >&2; exit 3")
    assert (failure.value.exit_code, failure.value.stderr) == (3, "why\n")
    with pytest.raises(InvalidArgumentException, match="no folder"):
        run("true", cwd="/absent")
    with pytest.raises(TimeoutException):
        run("sleep 1000", timeout=1)

    cat, sleeper = run("cat", background=True, stdin=True), run("sleep 999", background=True)
    assert {process.pid for process in box.commands.list()} == {cat.pid, sleeper.pid}
    cat.send_stdin("héllo")
    cat.close_stdin()
    assert box.commands.connect(cat.pid).wait().stdout == "héllo"
    assert sleeper.kill()
    with pytest.raises(CommandExitException):
        sleeper.wait()
    assert not sleeper.kill()
    with pytest.raises(NotFoundException):
        box.commands.connect(99999)


def check_that_descendants_end(box):
    run = box.commands.run
    with pytest.raises(TimeoutException):
        run("setsid sleep 777 & (nohup sleep 777 >/dev/null &); sleep 777", timeout=3)
    assert run("pgrep -fc 'sleep 77[7]' || true").stdout == "0\n"
    starter = run("setsid sleep 777 &", background=True)
    starter.wait()
    until(lambda: run("pgrep -fc '^sleep 777' || true").stdout == "1\n")
    starter.kill()
    assert run("pgrep -fc 'sleep 77[7]' || true").stdout == "0\n"


def check_the_length_of_commands(box):
    run = box.commands.run
    assert run("echo ok #".ljust(100_000, "x")).stdout == "ok\n"
    assert run("echo ok #" + "é" * 65_531).stdout == "ok\n"
    with pytest.raises(InvalidArgumentException, match=r"100,001 characters.*100,000.*files\.write"):
        run("x" * 100_001)
    with pytest.raises(InvalidArgumentException, match=r"131,072 bytes.*131,071"):
        run("é" * 65_536, background=True)
    with pytest.raises(InvalidArgumentException, match="128 KiB in one variable"):
        run("true", envs={"A": "é" * 70_000})


def check_that_a_path_means_one_thing(box):
    files, run = box.files, box.commands.run
    home = files.write("~/t", "x").path.removesuffix("/t")
    assert run("cat ~/t ~root/t; pwd", cwd="~").stdout == f"xx{home}\n"
    assert files.read("~root/t") == "x"
    assert box.run_code("import os; open(os.path.expanduser('~/t')).read()").text == "'x'"
    files.write("~/t", "y", user="daemon")
    assert run("cat ~/t", user="daemon").stdout == "y"

    run("mkdir -p near far/deep; ln -s ../far/deep near/link; echo near > near/x; echo far > far/x")
    assert files.read("near/link/../x") == "far\n"
    assert files.write("near/link/../y", "").path == "/home/user/far/y"
    assert run("pwd", cwd="near/link/..").stdout == "/home/user/far\n"
    files.remove("near/link/../x")
    files.remove("near/absent/../x")
    files.remove("near/x/../x")
    with pytest.raises(InvalidArgumentException, match="ends in"):
        files.remove("far/deep/..")
    files.rename("near/link/../y", "near/link/../z")
    files.remove("near/link")
    assert run("find near far | sort").stdout.split() == ["far", "far/deep", "far/z", "near", "near/x"]


def check_text_that_is_no_unicode(box):
    assert box.commands.run("mkdir odd; cd odd; touch $'caf\\xe9'; ls").stdout == "caf\ufffd\n"
    assert [entry.name for entry in box.files.list("odd")] == ["caf\U0010fee9"]
    assert box.run_code("import os; print(*os.listdir('odd'))").logs.stdout == ["caf\ufffd\n"]
    box.files.write("names", "caf\udce9")
    assert box.files.read("names", "bytes") == b"caf\xe9"
    for refused in (
        lambda: box.files.write("names", "\ud83d"),
        lambda: box.files.read("\ud83d"),
        lambda: box.commands.run("echo \ud83d"),
    ):
        with pytest.raises(InvalidArgumentException):
            refused()


def test_commands_and_files_act_as_in_a_shell(box):
    check_that_descendants_end(box)
    check_the_length_of_commands(box)
    check_that_a_path_means_one_thing(box)
    check_text_that_is_no_unicode(box)


def test_files(box):
    files, odd = box.files, "d/é &?#%.txt"
    assert files.write(odd, "hi").path == f"/home/user/{odd}"
    files.write_files([{"path": "d/e/raw", "data": b"\xff\x00"}, {"path": "empty", "data": ""}])
    assert (files.read(odd), files.read("d/e/raw", "bytes"), files.read("empty")) == ("hi", b"\xff\x00", "")
    listed = [(entry.name, entry.type) for entry in files.list("d", depth=2)]
    assert listed == [("e", FileType.DIR), ("raw", FileType.FILE), ("é &?#%.txt", FileType.FILE)]
    assert files.rename(odd, "/tmp/new/a").size == 2 and not files.exists(odd)
    assert files.make_dir("m") and not files.make_dir("m")
    files.remove("d")
    with pytest.raises(FileNotFoundException):
        files.read("d/e/raw", format="stream")
    with pytest.raises(InvalidArgumentException, match="no regular file"):
        files.write("m", bytes(4 * MIB))

    def broken():
        yield b"half"
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        files.write("/tmp/new/a", broken())
    until(lambda: len(files.list("/tmp/new")) == 1)
    assert files.read("/tmp/new/a") == "hi"


@pytest.mark.full
def test_a_large_file_needs_little_memory(box, where):
    processes = [psutil.Process(), *([psutil.Process(where.process.pid)] if where else [])]
    box.files.write("large", bytes(MIB))
    box.files.read("large")
    sizes, sent, received = [], hashlib.sha256(), hashlib.sha256()

    def measure():
        sizes.append(sum(process.memory_info().rss for process in processes))

    def chunks():
        for _ in range(LARGE):
            measure()
            sent.update(chunk := os.urandom(1024) * 1024)
            yield chunk

    assert box.files.write("large", chunks()).size == LARGE * MIB
    for chunk in box.files.read("large", format="stream"):
        received.update(chunk)
        measure()
    assert received.digest() == sent.digest()
    assert max(sizes) - sizes[0] < 32 * MIB


def test_a_guest_port_is_forwarded_to_loopback(box):
    box.run_code("""
import socket, threading
listener = socket.create_server(("127.0.0.1", 8123))
def serve():
    with listener.accept()[0] as peer:
        peer.sendall(peer.makefile("rb").read().upper())
threading.Thread(target=serve).start()
""")
    port = box.forward_port(8123)
    assert box.get_host(8123) == f"127.0.0.1:{port}"
    with socket.create_connection(("127.0.0.1", port), patience(60)) as peer:
        peer.sendall(b"abc" * 400_000)
        peer.shutdown(socket.SHUT_WR)
        assert peer.makefile("rb").read().count(b"ABC") == 400_000
    with socket.create_connection(("127.0.0.1", box.forward_port(8124)), patience(60)) as nobody:
        assert nobody.recv(1) == b""
    box.kill()
    assert port not in [
        one.laddr.port for one in psutil.Process().net_connections() if one.status == "LISTEN"
    ]
