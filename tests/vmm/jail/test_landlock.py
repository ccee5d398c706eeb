"""The jail of a host that forbids user namespaces. A shell stands in for the VMM: tests/network runs a real one."""

import os
import socket
import subprocess

import pytest

from zeish_kernel.base import apparmor, landlock
from zeish_kernel.vmm.jail import support
from zeish_kernel.vmm.launch import Launcher


@pytest.fixture
def run(tmp_path, monkeypatch):
    if not landlock.is_usable():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("This Linux has no Landlock.")
    monkeypatch.setattr(support, "_attempt", lambda **options: "Operation not permitted")
    monkeypatch.setattr(support, "find", support.trial)
    (launcher := Launcher(tmp_path / "vm", tap=True)).make_folder()
    assert launcher.support.jail.startswith("Landlock") and launcher.jailed and not launcher.tap
    (tmp_path / "vm/shared/memory").write_text("shared")
    (tmp_path / "secret").write_text("secret")

    async def run(script):
        process = await launcher.launch(["/bin/sh", "-c", script], memory_on_stdin=True)
        return await process.exited, process.output

    return run


async def test_it_writes_only_to_its_own_folder_and_reads_no_other(run, tmp_path):
    assert await run("cat > own; cat own shared/memory") == (0, "sharedshared")
    for script in (
        "echo x >> shared/memory",
        "echo x >> /proc/self/fd/0",
        "truncate -s 0 shared/memory",
        "rm shared/memory",
        "mv shared moved",
        "chmod 0 shared/memory",
        "chmod 0 ../secret",
        "touch -c ../secret",
        "ln shared/memory mine",
        "ln -s ../secret link",
        "mkdir folder",
        "touch ../new",
        "cat ../secret",
        "ls ..",
        f"cat /proc/{os.getpid()}/environ",
        f"cat /proc/{os.getpid()}/root{tmp_path}/secret",
        "unshare --user true",
    ):
        code, said = await run(script)
        assert code in (1, 2) and "Traceback" not in said, script
    assert (tmp_path / "vm/shared/memory").read_text() == "shared"


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
async def test_it_reaches_none_of_the_users_sockets(run, tmp_path, kind):
    with socket.socket(socket.AF_UNIX, kind) as own, socket.create_server(("127.0.0.1", 0)) as port:
        own.bind(path := str(tmp_path / "bus"))
        if kind == socket.SOCK_STREAM:
            own.listen()
        for family, place in (
            ("UNIX", f'un("{path}")'),
            ("INET", f"in({port.getsockname()[1]}, INADDR_LOOPBACK)"),
        ):
            attempt = f"socket(S, AF_{family}, {int(kind)}, 0) && connect(S, pack_sockaddr_{place}) or die $!"
            code, said = await run(f"perl -MSocket -e '{attempt}'")
            assert code and ("not permitted" in said or "not supported" in said), said


@pytest.mark.skipif(os.geteuid() != 0, reason="its command would ask for a password")
def test_ubuntus_step_gives_this_user_a_launcher_that_the_jail_then_uses(tmp_path, monkeypatch):
    (tmp_path / "switch").write_text("1\n")
    (tmp_path / "apparmor_parser").write_text("#!/bin/sh\ngrep -q userns, $2")
    (tmp_path / "apparmor_parser").chmod(0o755)
    for name in ("SWITCH", "FOLDER", "PROFILE"):
        monkeypatch.setattr(apparmor, name, tmp_path / name.lower())
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert apparmor.is_needed() and support._namespace_cure() == apparmor.CURE
    subprocess.run(apparmor.command(), shell=True, check=True)
    assert not apparmor.is_needed() and apparmor.launcher().stat().st_mode & 0o777 == 0o500
    assert (
        support.command.namespaces(tap=True)[0] == str(apparmor.launcher())
        and not support.trial().no_namespaces
    )
