"""The README's example, from a wheel, as a user who isn't root."""

import os
import re
import subprocess
import sys
import sysconfig

import nbformat
import pytest
from nested import CHECKOUT, wheel

BEFORE = """
import os, shutil
df = [1, 2, 3]
os.mkdir('data'); open('data/rows', 'w').write('precious')
fit, score = lambda df, depth: sum(df) * depth, str
"""
AFTER = "print(df, open('data/rows').read(), [run.value for run in runs])"


@pytest.mark.only_on("firecracker")
@pytest.mark.skipif(os.geteuid() == 0, reason="it is about what other users can do")
def test_the_example_runs_from_a_wheel(template, tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {"ZEISH_VMM": "auto", "ZEISH_MEMORY": "2G", "ZEISH_VCPUS": "1"}

    def run(*argv):
        done = subprocess.run(argv, cwd=tmp_path / "project", env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    (tmp_path / "project").mkdir()
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    # A path in such a file brings the dependencies, but not the checkout, which another such file adds there.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(python, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "-I", wheel.newest())
    assert run(python, "-c", "import zeish_guest; print(zeish_guest.__file__)").stdout.startswith(
        str(packages)
    )

    example = (CHECKOUT / "README.md").read_text().partition("**Limits**")[0]
    cells = [BEFORE, *re.findall(r"```python\n(.*?)```", example, re.DOTALL), AFTER]
    assert len(cells) == 6
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbformat.write(notebook, tmp_path / "project/example.ipynb")
    run(python.with_name("zeish"), "install", "--sys-prefix")
    done = run(python.with_name("zeish"), "run", "example.ipynb")

    assert done.stdout.endswith("[1, 2, 3] precious ['12', '24', '48']\n")
    assert "emulated" not in done.stderr
