"""Which of its notebooks' imports a project's template makes."""

import json

import pytest

from zeish_kernel import settings
from zeish_kernel.base.home import Home
from zeish_kernel.cli import notebook_imports
from zeish_kernel.images.projects import Project
from zeish_kernel.kernel import preload
from zeish_kernel.runtime import Runtime


@pytest.fixture
def find(tmp_path):
    def run(*notebooks, others=()):
        files = dict.fromkeys(others, tmp_path / "unread")
        for number, cells in enumerate(notebooks):
            path = files[f"{number}.ipynb"] = tmp_path / f"{number}.ipynb"
            content = {"cells": [{"cell_type": "code", "source": cell.splitlines(True)} for cell in cells]}
            path.write_bytes(json.dumps(content).encode("utf-8-sig"))
        return notebook_imports.find(files)

    return run


def test_every_form_of_import_is_found_and_the_commonest_come_first(find):
    first = [
        "%matplotlib inline\r\nimport os, polars as pl,  a.b as c  # import d\r\n",
        "from x.y import (\n z)",
    ]
    second = ["from . import e\nfrom x.y import w; print('import f')\nif g:\n    import h\nimport é"]
    assert find(first, second) == ["x.y", "polars", "a.b"]


def test_the_projects_own_modules_are_left_out(find):
    cells = ["import wines.data, helpers, tabulate"]
    assert find(cells, others=["src/wines/__init__.py", "notebooks/helpers.py", "tabulate.csv"]) == [
        "tabulate"
    ]


@pytest.mark.parametrize(
    "set_up", ["os.environ['KERAS_BACKEND'] = 'jax'", "%env A=1", "load_dotenv()", "%pip install -U keras"]
)
def test_a_module_that_any_notebook_sets_up_first_is_left_out(find, set_up):
    assert find(["import seaborn", set_up, "import keras"], ["import keras.layers"]) == ["seaborn"]


@pytest.mark.parametrize("content", [b"", b"<<<<<<< HEAD", b"[]", b'{"cells": [1]}', b"\xff\xff\xff"])
def test_a_notebook_that_cant_be_read_is_passed_over(tmp_path, content):
    (path := tmp_path / "a.ipynb").write_bytes(content)
    assert notebook_imports.find({"a.ipynb": path}) == []


def test_a_template_has_them_only_in_that_environment_and_with_no_variables(tmp_path):
    project = Project(Home(tmp_path / "home"), tmp_path)
    project.update(imports=["seaborn", "pandas"])

    def modules(**given):
        chosen = settings.Settings(**{"image": project.image, **given})
        return preload.modules(Runtime(None, chosen, tmp_path, project=project))

    assert modules() == (*modules(image="default"), "seaborn")
    assert modules(envs=["HF_HOME=/data"]) == modules(image="default")
    assert (modules(preload="sympy, scipy.stats"), modules(preload="[]")) == (("sympy", "scipy.stats"), ())
