"""`zeish run --cache`."""

import os
import re
import subprocess

import nbformat
import pytest
from server.running import ZEISH

from zeish_kernel.store import names, scopes
from zeish_kernel.store.store import Store


@pytest.fixture
def run(template, home, tmp_path):
    """Returns the first cell that ran, why, and all that was printed."""
    (project := tmp_path / "project").mkdir()

    def run(*cells, flags=(), **env):
        made = [cell if isinstance(cell, dict) else nbformat.v4.new_code_cell(cell) for cell in cells]
        nbformat.write(nbformat.v4.new_notebook(cells=made), project / "study.ipynb")
        command = [*ZEISH, "run", "--cache", "--memory=2G", "--vcpus=1", *flags, "study.ipynb"]
        done = subprocess.run(command, cwd=project, env=os.environ | env, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr
        found = re.search(r"Cell (\d+) runs, as (.*)\.|Nothing has changed", done.stderr)
        run.printed = [line for line in done.stdout.splitlines() if line and not line.startswith("──")]
        return (int(found[1]), found[2]) if found[1] else None

    run.project = project
    yield run
    with Store(home) as store:
        names.drop_scope(store, scopes.of_path(store, project / "study.ipynb"))


def test_a_run_begins_at_the_first_cell_whose_code_or_files_have_changed(run):
    (run.project / "raw.csv").write_text("1")
    cells = [
        "import os; print(mark := os.urandom(4).hex()); shown = display('old', display_id=True)",
        "os.makedirs('out', exist_ok=True); open('out/clean.csv', 'w').write(raw := open('raw.csv').read())",
        "shown.update('new'); print(raw, os.path.exists('flag.txt'))",
    ]
    assert run(*cells, "print(mark)") == (1, "it is new or changed, or hasn't run in this order")
    mark = run.printed[0]
    (run.project / "notes.txt").write_text("no cell reads this")
    assert run(*cells, "print(mark, 2)", flags=["--output", "../out.ipynb"])[0] == 4
    assert run.printed == [mark, "'old'", "1", "1 False", f"{mark} 2"]
    saved = nbformat.read(run.project.parent / "out.ipynb", 4).cells
    assert [cell.execution_count for cell in saved] == [1, 2, 3, 4] and saved[0].outputs[1].data[
        "text/plain"
    ] == "'new'"
    (run.project / "flag.txt").touch()
    assert run(*cells) == (3, "flag.txt is new") and run.printed[-1] == "1 True"
    (run.project / "raw.csv").write_text("2")
    assert run(*cells) == (2, "raw.csv has changed") and run.printed[-1] == "2 True"


@pytest.mark.full
def test_whatever_a_result_may_rest_on_makes_its_cell_run(run, tmp_path):
    project, disk = run.project, tmp_path / "disk"
    for path in (
        project / "parts/a.txt",
        project / "helper.py",
        project / "size.bin",
        project / "real.txt",
        disk / "far.csv",
    ):
        path.parent.mkdir(exist_ok=True)
        path.write_text("N = 1")
    (project / "link.txt").symlink_to("real.txt")
    cells = [
        "import glob, os, pandas, matplotlib.pyplot as plt; pandas.DataFrame({'a': [1]}).to_parquet('t.parquet')",
        "import helper",
        "glob.glob('parts/*')",
        "!stat -c %s size.bin",
        "open('link.txt').read()",
        f"open('{disk}/far.csv').read()",
        "plt.plot([1]); plt.savefig('plot.png')",
    ]
    env = {"ZEISH_DATA_FOLDERS": str(disk)}
    run(*cells, **env)
    assert run(*cells, **env) == (1, "t.parquet is new"), "pandas looks before it writes"
    assert run(*cells, **env) is None
    (project / "plot.png").unlink()
    assert run(*cells, **env) == (7, "plot.png is gone")
    for number, path in [
        (6, disk / "far.csv"),
        (5, "real.txt"),
        (4, "size.bin"),
        (3, "parts/b.txt"),
        (2, "helper.py"),
    ]:
        (project / path).write_text("N = 22")
        found = run(*cells, **env)
        assert found[0] == number and found[1].startswith(str(path))
    assert run(*cells[:1], **env, TZ="Asia/Tokyo") == (1, "the variables have changed")
    assert run(*cells[:1], TZ="Asia/Tokyo") == (1, "the settings have changed")


@pytest.mark.full
def test_a_cell_that_cannot_be_known_to_repeat_itself_always_runs(run):
    tagged = nbformat.v4.new_code_cell("y = 2", metadata={"tags": ["no-cache"]})
    for cell, why in [
        (tagged, "it has the tag `no-cache`"),
        (
            "import socket\ntry: socket.getaddrinfo('a.invalid', 80)\nexcept OSError: pass",
            "it used the network",
        ),
        ("%%fork\n1", "it uses one of this kernel's own magics"),
        ("open('log.txt', 'a').write('more')", "log.txt is new"),
        ("print('x' * (5 << 20))", "its output isn't kept"),
    ]:
        run("x = 1", cell, "x", ZEISH_NETWORK="none")
        assert run("x = 1", cell, "x", ZEISH_NETWORK="none") == (2, why)
