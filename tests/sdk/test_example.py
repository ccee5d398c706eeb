import subprocess
import sys
from pathlib import Path

import pytest

from zeish_kernel.base.deadlines import patience

pytestmark = pytest.mark.full

HARNESS = Path(__file__).parents[2] / "examples" / "eval_harness.py"


def test_the_eval_harness_grades_every_candidate(template):
    printed = subprocess.check_output([sys.executable, HARNESS, "--seconds", str(patience(8))], text=True)
    assert printed.splitlines()[-2:] == [
        "6 pass, 6 wrong, 4 error, 3 timeout, 1 wrecked",
        "The warmed sandbox is intact: True",
    ], printed
