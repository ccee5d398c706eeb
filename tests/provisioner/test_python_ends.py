"""The relay and the machine outlive a notebook's Python."""

import subprocess
import sys

import nbformat
import pytest

from zeish_kernel.base.deadlines import patience

pytestmark = pytest.mark.full

SEGFAULT = "import ctypes; ctypes.string_at(0)"


def test_a_crash_is_shown_and_announced_as_a_restart_and_can_be_undone(launch):
    kernel = launch(autosnapshot="every", workspace="sync")
    kernel.run("import ipywidgets; x = 1; slider = ipywidgets.IntSlider()")
    relay, slider = kernel.pid, kernel.value("slider.model_id")
    fatal = f"x = 2; print('so far'); open('partial.txt', 'wb', 0).write(b'out'); {SEGFAULT}"
    requests = [kernel.send(fatal), kernel.send("x")]
    run = kernel.wait(requests[0])
    assert run.stdout == "so far\n" and "killed by SIGSEGV" in run.of("error")[0]["evalue"]
    assert kernel.wait(requests[1]).status == "aborted"
    assert (kernel.cwd / "partial.txt").read_text() == "out"
    kernel.until(lambda message: message["content"].get("execution_state") == "restarting")
    kernel.until(lambda m: m["msg_type"] == "comm_close" and m["content"]["comm_id"] == slider)

    assert kernel.value("'x' in dir()") is False and kernel.pid == relay and kernel.manager.is_alive()
    kernel.run("%undo")
    assert kernel.value("x") == 1


def test_undo_works_when_no_python_starts(launch):
    kernel = launch(autosnapshot="every")
    kernel.run("import site; x = 1")
    code = "import os; open('/tmp/starts', 'ab', 0).write(b'.'); os.write(2, b'broken'); os._exit(9)"
    kernel.attempt(f"open(site.getsitepackages()[0] + '/bad.pth', 'wb', 0).write(b{code!r}); exit()")
    assert "status 9 as it started (broken): go back with `%undo`" in kernel.attempt("x").error
    assert kernel.client.kernel_info(reply=True, timeout=patience(60))["content"]["status"] == "ok"
    assert sum(m["content"].get("execution_state") == "restarting" for m in kernel.heard) == 1
    kernel.run("%undo")
    assert kernel.value("x") == 1


@pytest.mark.parametrize(
    "command",
    [
        "papermill in.ipynb out.ipynb -k zeish",
        "nbconvert --execute --to notebook --ExecutePreprocessor.kernel_name=zeish in.ipynb",
    ],
    ids=["papermill", "nbconvert"],
)
def test_a_batch_runner_fails_at_the_fatal_cell(template, tmp_path, command):
    cells = [*map(nbformat.v4.new_code_cell, [SEGFAULT, "import time; time.sleep(3600)"])]
    notebook = nbformat.v4.new_notebook(cells=cells, metadata={"language_info": {"name": "python"}})
    nbformat.write(notebook, tmp_path / "in.ipynb")
    argv = [sys.executable, "-m", *command.split()]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=patience(120))
    assert done.returncode == 1 and "killed by SIGSEGV" in done.stderr
