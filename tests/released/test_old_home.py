"""Today's code opens all that an earlier release stored.

These tests are in one file so that one worker runs them, and fills each release's home once.
"""

import contextlib
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import e2b
import pytest
from jupyter_client.kernelspec import KernelSpecManager
from released.old_home import OldHome
from sdk.cells import begin
from server.running import Server, until
from workspace.plain_guest import files_under

from zeish_kernel import InvalidArgumentException, PtySize, Sandbox, SandboxException, SandboxQuery
from zeish_kernel.base import emulation
from zeish_kernel.base.home import Home
from zeish_kernel.images import squashfs
from zeish_kernel.images.projects import Project
from zeish_kernel.kernel import advice
from zeish_kernel.vmm.qemu import program

pytestmark = pytest.mark.filterwarnings("ignore::zeish_kernel.EmulationWarning")

GUEST_FILE = "open(__import__('zeish_guest.shell.host').shell.host.__file__).read()"
HAS_AVX2 = "'avx2' in open('/proc/cpuinfo').read()"


@pytest.fixture(scope="module")
def old(release, today, template, home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    images = json.loads(today.zeish("image", "ls", "--json", cwd=folder, env={}))
    old = OldHome(release, folder)
    try:
        old.fill(home.path, next(image for image in images if image["name"] == "default"))
        yield old
    finally:
        shutil.rmtree(folder)


@pytest.fixture
def start(old, today):
    """Starts today's relay on the old home. Unlike `launch`, it leaves the snapshots for the next test."""
    with contextlib.ExitStack() as stack:

        def start(project, env=None, **options):
            kernel = old.kernel(project, {**today.env, **(env or {})}, **options)
            stack.callback(kernel.stop)
            today.assert_ran_in(kernel.start().pid)
            return kernel

        yield start


@pytest.fixture
def embedded(old, monkeypatch):
    for name, value in old.env.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def old_box(old, embedded):
    """A sandbox whose sandboxd is the release's."""
    with Sandbox.create(old.paused["embedded"]["snapshot"], timeout=0) as box:
        yield box


@pytest.fixture
def avx2_is_right():
    return program.numbers(program.find("qemu", "").version) >= emulation.AVX2_FROM


def assert_whole(kernel):
    """It has the memory, the disk and the child process of the snapshot `old`."""
    assert kernel.value("data == b'ab' * (8 << 20), open('/root/kept').read()") == (True, "precious")
    assert kernel.value("child.communicate(b'after')[0], child.returncode") == (b"before after", 0)


def test_a_snapshot_restores_forks_and_saves_again(old, start):
    kernel = start("saved")
    kernel.run("%restore old")
    assert kernel.value(GUEST_FILE) == (old.release.folder / "guest/zeish_guest/shell/host.py").read_text()
    assert_whole(kernel)
    kernel.run("data[0] = 0\nopen('result.txt', 'w').write('out')")
    assert [path.read_text() for path in kernel.cwd.rglob("result.txt")] == ["out"]
    kernel.run("%%fork 2\ndata.count(b'ab') + fork_index")
    kernel.run("%snapshot new")
    kernel.run("%restore new")
    found = kernel.value("[run.value for run in forks], open('/root/kept').read()")
    assert found == ([(8 << 20) - 1, 8 << 20], "precious")


def test_a_snapshot_is_compared_and_gives_its_variables(start):
    kernel = start("saved")
    shown = kernel.run("%diff old").shown
    assert "bytearray 16777216" in shown and "/root/kept" in shown
    kernel.run("%recover data --from old")
    assert kernel.value("data == b'ab' * (8 << 20)")


def test_a_kept_clone_restores(old, start):
    kernel = start("saved")
    kernel.run(f"%restore {old.kept_clone}")
    assert kernel.value("word, open('/root/word').read(), kept[0].value") == ("clone", "clone", 5)
    assert_whole(kernel)


def test_snapshots_are_listed_with_their_notebook_and_message(old, today):
    listed = json.loads(today.zeish("snapshots", "saved/work.ipynb", "--json", cwd=old.folder, env=old.env))
    messages = {name: snapshot["message"] for snapshot in listed for name in snapshot["names"]}
    assert messages["old"] == "from before" and old.kept_clone in messages


@pytest.mark.full
def test_a_restart_after_a_restore_keeps_the_disk_and_leaves_a_faulty_cpu(old, start, avx2_is_right):
    kernel, had_avx2 = start("saved"), not old.release.is_before_0_1_0
    for _ in range(2):
        said = (
            kernel.run("%restore old").stderr + kernel.run("open('/root/later', 'w').write('since')").stderr
        )
        assert said.count(advice.MISCOMPUTES) == (had_avx2 and not avx2_is_right)
    assert kernel.value(HAS_AVX2) == had_avx2
    kernel.restart()
    assert advice.MISCOMPUTES not in kernel.run("pass").stderr
    assert kernel.value(HAS_AVX2) == avx2_is_right
    found = kernel.value("'data' in dir(), open('/root/kept').read(), open('/root/later').read()")
    assert found == (False, "precious", "since")


def test_a_running_kernel_of_the_release_kept_the_home_to_itself(old):
    """The next test shows that it went on, and that it lost no automatic snapshot."""
    assert old.refusal.returncode == 1
    assert re.search(rf"Another version .* \(process {old.refused_for}\)", old.refusal.stderr)


@pytest.mark.full
def test_the_next_relay_of_a_restart_finds_the_disk_and_the_undo_history(old, start):
    kernel = start("restarted", manager=old.restarted_connection())
    assert kernel.value("'step' in dir(), open('/root/step').read()") == (False, "two")
    kernel.run("%undo")
    assert kernel.value("step, open('/root/step').read()") == (2, "two")
    shown = kernel.run("%undo").shown
    assert kernel.value("step, open('/root/step').read()") == (1, "one")
    if not old.release.is_before_0_1_0:  # version 2 of the history has the cells too
        assert "Undid [3] step = 2" in shown


def test_the_ledger_still_tells_an_output_from_a_file_of_the_users(old, start):
    kernel = start("outputs")
    assert kernel.value("open('made.csv').read(), open('made.pkl').read()") == ("later", "old")
    assert not any(path.is_symlink() for path in kernel.cwd.rglob("*"))
    assert not kernel.run("open('made.csv', 'w').write('new')").stderr
    assert files_under(kernel.cwd) >= {"made.csv", "zeish-out/work/made.pkl", "own.csv"}
    assert [path.read_text() for path in kernel.cwd.rglob("made.csv")] == ["new"]


@pytest.mark.full
def test_an_old_snapshot_gets_todays_workspace_and_deletes_no_file(old, start):
    """It has a placeholder and a gate, and its cell had deleted a file of the user's."""
    kernel = start("outputs")
    kernel.run("open('today.csv', 'w').close()\n%restore before")
    found = kernel.value("open('made.csv').read(), open('big.dat', 'rb').read(2), len(os.listdir('many'))")
    assert found == ("old", b"ok", 450)
    assert (kernel.cwd / "made.csv").read_text() == "old" and not (kernel.cwd / "today.csv").exists()
    assert {path.name for path in kernel.cwd.rglob("*.csv")} >= {"own.csv", "after.csv"}
    kernel.run("os.mkdir('d'); os.rename('made.csv', 'd/.zattrs')\n%snapshot mixed")
    kernel.run("os.remove('d/.zattrs')")
    assert not os.listdir(kernel.cwd / "d")
    kernel.run("%restore mixed")
    kernel.restart()
    assert kernel.value("open('d/.zattrs').read()") == (kernel.cwd / "d/.zattrs").read_text() == "old"


def test_a_project_keeps_its_environment(old):
    if old.release.is_before_0_1_0:
        pytest.skip("It had no projects")
    (root := old.folder / "project").mkdir()
    (root / "requirements.txt").write_text("scipy")
    old.release.program("write_project", cwd=root, env=old.env)
    project = Project.around(Home(old.path), root / "notebooks", root)
    assert project.plain_image("default") == project.plain_image("tiny") == project.image
    assert project.kept(project.image) == {"six": "1.17.0"}
    assert (project.record.digest, project.record.imports) == (project.digest(), ["scipy"])


@pytest.mark.full
def test_an_archive_brings_its_snapshot_and_image_to_an_empty_home(old, today, start):
    env = {"ZEISH_HOME": str(old.folder / "empty")}
    today.zeish("import", old.archive, cwd=old.folder, env=env)
    (snapshot,) = json.loads(today.zeish("snapshots", "--json", cwd=old.folder, env=env))
    assert (snapshot["names"], snapshot["message"]) == (["old"], "from before")
    kernel = start("imported", env, snapshot=snapshot["id"])
    assert_whole(kernel)
    assert kernel.run("!echo $WRITTEN_BY").stdout.strip() == old.release.name


def test_an_image_is_listed_and_read(old, today, tmp_path):
    listed = json.loads(today.zeish("image", "ls", "--json", cwd=old.folder, env=old.env))
    (tiny,) = (image for image in listed if image["name"] == "tiny")
    found = [tiny[name] for name in ("python", "env", "workdir", "user")]
    assert found == ["/bin/python", {"A": "1"}, "/srv", "7:8"]
    tree = squashfs.read(Path(tiny["root"]), tmp_path)
    assert (tree.read("link/note"), tree.get("srv/note").uid) == (b"tiny", 7)


def test_an_image_boots_with_its_record(old, start):
    assert start("fresh").value("__import__('os').environ['WRITTEN_BY']") == old.release.name


@pytest.mark.parametrize("provisioner", [True, False], ids=["jupyter", "without a provisioner"])
def test_a_kernelspec_starts_with_its_settings(old, start, provisioner, tmp_path):
    specs = KernelSpecManager()
    if not provisioner:
        # VS Code runs the command as it stands, and the command names the first file.
        spec = json.loads(Path(specs.get_kernel_spec(old.plain_spec).resource_dir, "kernel.json").read_text())
        del spec["metadata"]["kernel_provisioner"]
        (tmp_path / old.plain_spec).mkdir()
        (tmp_path / old.plain_spec / "kernel.json").write_text(json.dumps(spec))
        specs = KernelSpecManager(kernel_dirs=[str(tmp_path)])
    kernel = start("fresh", manager={"kernel_name": old.plain_spec, "kernel_spec_manager": specs})
    kernel.run("import os")
    assert kernel.value("os.environ['FROM_SPEC'], os.path.exists('work.ipynb')") == ("yes", False)


def test_a_kernelspec_starts_from_its_snapshot(old, start):
    assert_whole(start("fresh", manager={"kernel_name": old.warm_spec}))


@pytest.mark.parametrize("place", ["embedded", "server"])
def test_a_paused_sandbox_wakes_whole(old, embedded, place):
    ids = old.paused[place]
    with Server(defaults=True) if place == "server" else contextlib.nullcontext() as server:
        access = server.access if server else {}
        (info,) = Sandbox.list(SandboxQuery(metadata={"owner": "ada"}), **access)
        assert (info.sandbox_id, info.state) == (ids["sandbox"], "paused")
        with Sandbox.connect(ids["sandbox"], **access) as box:
            assert box.run_code("import os; x, os.environ['GREETING']").text == "(42, 'hello')"
            assert box.files.read("notes/kept.bin", "bytes") == bytes(range(256)) * 1024
            command = box.commands.connect(ids["pid"])
            command.send_stdin("waking\n")
            assert command.wait().stdout == "before\nafter waking\n"
            assert [(one.snapshot_id, one.names) for one in box.list_snapshots()] == [
                (ids["snapshot"], ["base"])
            ]
            if server:
                theirs = e2b.Sandbox.connect(box.sandbox_id, sandbox_url=server.url, **access)
                assert theirs.files.write("by-e2b", "x").path == "/home/user/by-e2b"
                assert theirs.commands.run("cat by-e2b").stdout == "x"
            if old.release.is_before_0_1_0:
                with pytest.raises(InvalidArgumentException, match="which has no terminals"):
                    box.pty.create(PtySize(24, 80))
            else:
                assert box.run_code("y", context=ids["context"]).text == "7"
                terminal, shown = box.pty.connect(ids["terminal"]), []
                terminal.send_stdin("echo $word before; exit\n")
                terminal.wait(on_pty=shown.append)
                assert b"typed before" in b"".join(shown)
            box.restore("base")
            assert box.run_code("x").text == "41"


def test_an_old_sandboxd_serves_code_commands_files_and_forks(old, old_box):
    printed = []
    assert old_box.run_code("print(x); x += 2", on_stdout=printed.append).error is None
    assert "".join(map(str, printed)) == "41\n"
    old_box.files.write("new.txt", "written")
    (clone,) = old_box.fork()
    with clone:
        assert clone.pause() and clone.resume().run_code("x").text == "43"
        assert clone.commands.run("cat new.txt").stdout == "written"
        assert [command.pid for command in clone.commands.list()] == [old.paused["embedded"]["pid"]]


def test_an_old_sandboxd_keeps_a_cells_envs_out_of_its_copies(old, embedded):
    envs, seen = {"TOKEN": "once"}, "__import__('os').environ.get('TOKEN')"
    with (
        Sandbox.create(old.paused["embedded"]["snapshot"], timeout=0, magics=True) as box,
        ThreadPoolExecutor() as pool,
    ):
        assert not box.run_code(f"%%fork\n{seen} or 'absent'", envs=envs).error
        assert box.run_code("forks[0].value").text == "'absent'"
        cell = begin(pool, box, f"print(flush=True); __import__('time').sleep(2); {seen}", envs=envs)
        with box.fork()[0] as clone:
            assert [run.text for run in (cell.result(), clone.run_code(seen))] == ["'once'", None]


def test_each_restore_of_a_sandbox_with_a_faulty_cpu_says_so(old, old_box, avx2_is_right):
    def warnings():
        return "".join(old_box.run_code("x").logs.stderr).count(advice.MISCOMPUTES)

    is_faulty = not (old.release.is_before_0_1_0 or avx2_is_right)
    assert (warnings(), warnings()) == (is_faulty, 0)
    old_box.restore(old.paused["embedded"]["snapshot"])
    assert warnings() == is_faulty


def test_a_restore_brings_back_an_old_sandbox_whose_python_has_ended(old, old_box):
    assert old_box.run_code("import os; os._exit(3)").error
    if old.release.is_before_0_1_0:  # its sandboxd ends with its Python
        until(lambda: not old_box.is_running())
        assert old_box.get_info().state == "stopped"
    else:
        assert old_box.run_code("'x' in dir()").text == "False"
    old_box.restore(old.paused["embedded"]["snapshot"])
    assert (old_box.get_info().state, old_box.run_code("x").text) == ("running", "41")


def test_an_old_sandboxd_starts_a_code_context_or_refuses_and_lives_on(old, old_box):
    if old.release.is_before_0_1_0:
        with pytest.raises(SandboxException, match="no code contexts"):
            old_box.create_code_context()
        with pytest.raises(SandboxException, match="no code contexts"):
            old_box.restart_code_context("default")
    else:
        assert old_box.run_code("'x' in dir()", context=old_box.create_code_context()).text == "False"
    assert old_box.run_code("x").text == "41"
