"""NumPy's own tests pass in an emulated guest. This is what a CPU must show on a version of QEMU."""

import io
import re
import tarfile
from importlib import import_module
from pathlib import Path

import pytest

from zeish_kernel import Sandbox

pytestmark = [
    pytest.mark.full,
    pytest.mark.timeout(3600),
    pytest.mark.filterwarnings("ignore::zeish_kernel.EmulationWarning"),
]

SUITES = {
    "sorting": "numpy._core.tests.test_multiarray -k 'sort or partition or argmax or argmin'",
    "ufuncs": "numpy._core.tests.test_umath numpy._core.tests.test_umath_accuracy",
    "linear algebra": "numpy.linalg.tests.test_linalg",
}


@pytest.fixture(scope="module")
def box(template):
    """It has the host's pytest, which is plain Python."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name in ("pytest", "_pytest", "pluggy", "iniconfig", "py"):
            path = Path(import_module(name).__file__)
            path = path.parent if path.name == "__init__.py" else path
            archive.add(path, path.name)
    with Sandbox.create(timeout=0) as box:
        box.files.write("pytest.tar", packed.getvalue())
        box.commands.run("tar xf pytest.tar")
        yield box


@pytest.mark.parametrize("suite", SUITES)
def test_numpy_passes_its_own_tests(box, suite):
    options = "-q --noconftest --assert=plain --tb=line --disable-warnings -m 'not slow'"
    output = box.commands.run(f"python -m pytest {options} --pyargs {SUITES[suite]}; true", timeout=0).stdout
    print(output[-3000:])
    summary = output.splitlines()[-1]
    assert int(re.search(r"(\d+) passed", summary)[1]) > 300 and not re.search(r"\d (failed|error)", summary)
