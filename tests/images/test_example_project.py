"""`notebooks/project/`, used as its README says, and `%vm keep` on top of it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from notebook_kernel import NotebookKernel
from own_home import copy_images

from zeish_kernel.images.projects import Project

pytestmark = [pytest.mark.full, pytest.mark.vm]

EXAMPLE = Path(__file__).parents[2] / "notebooks" / "project"
PREDICT = """
from zeish_guest.preloading import waiting
was_waiting = waiting.has("seaborn")
import seaborn
print(was_waiting and not waiting._dropped)
import joblib, multiprocessing, pandas, wines
model, (X, y) = joblib.load("../models/tree.pkl"), wines.split(pandas.read_parquet("../data/clean.parquet"))
with multiprocessing.Pool(2) as pool:
    squares = pool.starmap(pow, [(2, 2), (3, 2)])
cubes = joblib.Parallel(n_jobs=2)(joblib.delayed(pow)(n, 3) for n in (2, 3))
print(model.max_depth, model.score(X, y) > 0.9, squares, cubes)
"""


@pytest.fixture(scope="module")
def project(home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    root = shutil.copytree(
        EXAMPLE, folder / "wines", ignore=shutil.ignore_patterns("zeish-out", "*.parquet", "*.png")
    )
    project = Project(copy_images(home, folder / "home"), root)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZEISH_HOME", str(project.home.path))
        patch.setenv("ZEISH_AUTOSNAPSHOT", "off")
        assert project.image in command(root, "zeish_kernel", "install", "--project")
        yield project
    shutil.rmtree(folder)


def command(folder, *argv):
    done = subprocess.run([sys.executable, "-m", *argv], cwd=folder, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_papermill_runs_its_notebooks_and_a_third_that_uses_their_model(project, tmp_path):
    assert {"seaborn", "sklearn.tree"} <= set(
        project.record.imports
    ) and "wines" not in project.record.imports
    here = project.root / "notebooks"
    third = nbformat.read(here / "prepare.ipynb", 4)
    third.cells = [nbformat.v4.new_code_cell(PREDICT)]
    nbformat.write(third, here / "predict.ipynb")

    def run(name, *options):
        command(here, "papermill", f"{name}.ipynb", tmp_path / "out.ipynb", *options)
        outputs = [
            output
            for cell in nbformat.read(tmp_path / "out.ipynb", 4).cells
            for output in cell.get("outputs", [])
        ]
        return "".join(output.get("text") or output.data["text/plain"] for output in outputs)

    printed = run("prepare")
    assert "| Barolo " in printed and "zeish install" not in printed
    assert (here / "wines.png").read_bytes().startswith(b"\x89PNG")
    assert sorted(os.listdir(project.root / "data")) == ["clean.parquet", "names.csv"]
    printed = run("train", "-y", "depths: [1, 4]")
    assert "../models/tree.pkl (loading" in printed and ".localhost:" in printed
    assert not os.listdir(project.root / "models")
    assert "True\n4 True [4, 9] [8, 27]" in run("predict")


def test_kept_packages_last_until_their_image_is_removed(project):
    started = []

    def start(**settings):
        while started:
            started.pop().stop()
        settings["preload"] = False  # it would treble the time of each template
        started.append(NotebookKernel(project.root / "notebooks", "train.ipynb", {}, settings, {}))
        return started[0].start()

    try:
        kernel = start()
        with (project.root / "src/wines/__init__.py").open("a") as source:
            source.write("EDITED = True\n")
        kernel.run("from importlib.util import find_spec", timeout=300)
        assert "EDITED" in kernel.value("open(find_spec('wines').origin).read()")
        assert "%vm keep" in kernel.run("%pip install humanize==4.12.0", timeout=300).stderr
        kernel.run("import humanize; open(humanize.__file__, 'a').write('TAMPERED = True')")
        assert "humanize 4.12.0" in kernel.run("%vm keep", timeout=600).shown
        assert "Nothing new" in kernel.run("%vm keep").shown

        with (project.root / "pyproject.toml").open("a") as file:
            file.write("# changed\n")
        kernel = start()
        told = kernel.run("import humanize, tabulate", timeout=300).stderr
        assert "humanize 4.12.0" in told and f"zeish image rm {project.kept_image}" in told
        assert "pyproject.toml changed since it was built" in told
        assert not kernel.value("hasattr(humanize, 'TAMPERED')")

        command(project.root, "zeish_kernel", "image", "rm", project.kept_image)
        kernel.restart()
        assert "earlier build" in kernel.run("import humanize").stderr
        kernel.run("%vm reset")
        run = kernel.attempt("import tabulate, humanize")
        assert "No module named 'humanize'" in run.error and "%vm keep" not in run.stderr
        assert "`network`" in start(network="example.com").attempt("%vm keep").error
    finally:
        started[0].stop()
