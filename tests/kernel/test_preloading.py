"""A first `import` gives what it would with no preloading, whatever came before it."""

import pytest

WORKS = """
import io, pickle, numpy as np, pandas as pd, matplotlib.pyplot as plt, sklearn.ensemble, threadpoolctl
frame = pd.DataFrame({"x": np.arange(40.0), "kind": ["a", "b"] * 20})
frame.to_parquet(saved := io.BytesIO())
assert pd.read_parquet(saved).groupby("kind").x.sum().tolist() == [380, 400]
forest = sklearn.ensemble.HistGradientBoostingClassifier(max_iter=2).fit(frame[["x"]], frame.x > 19)
assert pickle.loads(pickle.dumps(forest)).score(frame[["x"]], frame.x > 19) == 1
frame.x.plot();
"""
IMPORTED_ANEW = "sorted({each.package for each in __import__('zeish_guest').preloading.waiting._dropped})"


def test_modules_wait_unseen_and_only_what_a_change_touches_is_imported_anew(launch, tmp_path):
    (tmp_path / "matplotlibrc").write_text("font.size: 21")
    (tmp_path / "own").mkdir()
    (tmp_path / "own/matplotlib.py").write_text("raise ImportError('the user\\'s own')")
    kernel = launch(cwd=tmp_path)
    kernel.run(
        "import importlib.util, os, sys; os.environ['UNRELATED'] = '1'; open('notes.txt', 'w').close()"
    )
    assert kernel.value("'pandas' in sys.modules, importlib.util.find_spec('pandas').name") == (
        False,
        "pandas",
    )
    kernel.run("import multiprocessing, pandas, sklearn.ensemble")
    assert kernel.value(f"{IMPORTED_ANEW}, 'matplotlib' in sys.modules") == ([], False)
    assert kernel.value("multiprocessing.process.ORIGINAL_DIR") == str(tmp_path)

    kernel.run("sys.path.insert(0, 'own')")
    assert kernel.attempt("import matplotlib").error == "ImportError: the user's own"
    kernel.run("del sys.path[0]\nimport matplotlib", timeout=300)
    assert kernel.value("matplotlib.rcParams['font.size']") == 21
    assert "pandas" not in kernel.value(IMPORTED_ANEW)


@pytest.mark.full
@pytest.mark.parametrize(
    ("before", "question", "answer"),
    [
        ("os.environ['SKLEARN_WORKING_MEMORY'] = '7'", "sklearn.get_config()['working_memory']", 7),
        ("os.environ['OMP_NUM_THREADS'] = '3'", "__import__('pyarrow').cpu_count()", 3),
        (
            "%pip install -q 'numpy==2.2.6' 'scikit-learn==1.7.2'",
            "np.__version__, sklearn.__version__",
            ("2.2.6", "1.7.2"),
        ),
        ("%pip install -q bottleneck", "pd.core.nanops._BOTTLENECK_INSTALLED", True),
        ("!echo 'EDITED = 1' >> $(ls /usr/local/lib/*/*/pandas/__init__.py)", "pd.EDITED", 1),
    ],
    ids=["python's variable", "a library's variable", "another version", "an optional package", "an edit"],
)
def test_what_a_cell_did_first_holds(kernel, before, question, answer):
    kernel.run(f"import os\n{before}", timeout=600)
    assert any("image/png" in shown["data"] for shown in kernel.run(WORKS, timeout=600).of("display_data"))
    assert kernel.value(question) == answer


THREADS = """
import threading
threads = [threading.Thread(target=__import__, args=[name]) for name in ("pandas", "sklearn.ensemble")]
[thread.start() for thread in threads]; import numpy; [thread.join() for thread in threads]; import pandas
assert pandas.core.frame.np is numpy and numpy.linalg.norm([1]) == 1
"""
LAZY = """
import importlib.util, sys
spec = importlib.util.find_spec("pandas"); spec.loader = importlib.util.LazyLoader(spec.loader)
sys.modules["pandas"] = lazy = importlib.util.module_from_spec(spec); spec.loader.exec_module(lazy)
assert len(lazy.Series([1])) == 1
"""
RELOADED = """
import importlib, matplotlib; importlib.reload(matplotlib); import matplotlib.pyplot
assert matplotlib.pyplot.rcParams is matplotlib.rcParams
"""
BLOCKED = """
import sys; sys.modules["pyarrow"] = None; import pandas
assert pandas.Series(["a"]).dtype.storage == "python"
"""
CONFIGURED = """
import logging.config, warnings; logging.config.dictConfig({"version": 1}); warnings.simplefilter("ignore")
import matplotlib.font_manager, scipy.special
assert not logging.getLogger("matplotlib.font_manager").disabled
with warnings.catch_warnings(record=True) as heard, scipy.special.errstate(all="warn"):
    scipy.special.gammaln(0)
assert heard
"""


@pytest.mark.full
@pytest.mark.parametrize("cell", ["THREADS", "LAZY", "RELOADED", "BLOCKED", "CONFIGURED"])
def test_other_ways_to_import_work_as_anywhere(kernel, cell):
    assert kernel.attempt(globals()[cell], timeout=300).error is None


@pytest.mark.full
def test_variables_that_python_reads_as_it_starts_hold(launch):
    kernel = launch(envs="PYTHONHASHSEED=0,PYTHONPATH=/own")
    kernel.run("import sys", timeout=300)
    assert kernel.value("sys.flags.hash_randomization, '/own' in sys.path") == (0, True)


@pytest.mark.full
def test_compiled_code_that_cant_be_loaded_again_fails_with_the_cure(kernel):
    kernel.run("%pip install -q xxhash", timeout=300)
    kernel.run(
        "from zeish_guest.preloading import recorder; recorder.run('import xxhash')"
    )  # as a template does
    kernel.run("%pip install -q --force-reinstall xxhash", timeout=300)
    error = kernel.attempt("import xxhash").error
    assert error.startswith("PreloadError: xxhash") and "restart the kernel" in error
    kernel.restart()
    kernel.run("import xxhash", timeout=300)


@pytest.mark.full
def test_a_new_kernel_in_which_one_would_fail_gets_another_python(launch):
    """SciPy, with its OpenBLAS, stands for a package of the user's."""
    waits = "__import__('zeish_guest').preloading.waiting.has('scipy.linalg')"
    assert launch(preload="scipy.linalg", memory="512M").value(waits)
    kernel = launch(preload="scipy.linalg", memory="512M", envs="GOTO_NUM_THREADS=1")
    assert not kernel.value(waits)
    kernel.run("import scipy.linalg", timeout=300)
