"""%diff and %recover."""

import re

import pytest

BEFORE = """
import os, site, numpy as np, pandas as pd
array, frame, same, gone = np.zeros(1000), pd.DataFrame({"a": range(5)}), [1, 2], "text"
lazy = (n for n in range(3))
from random import choice
for name in ("edited", "deleted", "rewritten"):
    open(f"{name}.txt", "w").write("one")
%snapshot before
"""
CHANGES = """
array[500] = frame.loc[3, "a"] = 7
del gone
new = {"<b>": 1}
open("edited.txt", "w").write("two"), open("rewritten.txt", "w").write("one"), open("added.txt", "w").write("x")
os.remove("deleted.txt"), os.remove("/usr/lib/os-release"), open("/etc/passwd", "a").write("\\n")
"""


def rows(run):
    return [re.split(r" {2,}", line)[:3] for line in run.shown.splitlines()[1:] if "  " in line]


def test_diff_shows_variables_files_and_packages_and_disturbs_nothing(launch, tmp_path):
    (tmp_path / "own.csv").write_text("the project's")
    kernel = launch(tmp_path)
    kernel.run(BEFORE)
    assert "own.csv" not in kernel.run("%diff").shown
    kernel.run(CHANGES)
    run = kernel.run("%diff")
    assert rows(run) == [
        *(["variable", "changed", name] for name in ("array", "frame")),
        ["variable", "removed", "gone"],
        ["variable", "added", "new"],
        ["file", "changed", "/etc/passwd"],
        ["file", "added", f"{tmp_path}/added.txt"],
        ["file", "removed", f"{tmp_path}/deleted.txt"],
        ["file", "changed", f"{tmp_path}/edited.txt"],
        ["file", "removed", "/usr/lib/os-release"],
    ]
    assert "may differ: lazy" in run.shown and "<b>'" not in run.of("display_data")[0]["data"]["text/html"]
    assert kernel.value("next(lazy)") == 0 and len(kernel.machines()) == 1

    kernel.run("os.makedirs(f'{site.getsitepackages()[0]}/left_pad-1.3.dist-info')\n%snapshot after")
    assert ["package", "removed", "left-pad"] in rows(kernel.run("%diff after before"))


def test_recover_brings_variables_back_and_nothing_else(kernel):
    kernel.run("class Point: pass\npoint, big, factor = Point(), bytes(20 << 20), 2\nlazy = (n for n in [])")
    kernel.run("class Scale:\n    def of(self, n=1): super().__init__(); return n * factor\n%snapshot good")
    kernel.run("point = big = Scale = None; factor = 10")
    assert "did you mean `point`" in kernel.attempt("%recover pont").error
    assert "from after cell [2]" in kernel.run("%recover point, big Scale").stdout
    assert kernel.value("isinstance(point, Point), len(big), Scale().of()") == (True, 20 << 20, 10)
    kernel.run("%recover factor --from good --as old")
    assert kernel.value("factor, old") == (10, 2)

    kernel.run("later = 1"), kernel.run("later = 2")
    for line, error in (
        ("factor factr --from good", "no variable `factr` in the snapshot good: did you mean `factor`?"),
        ("factor lazy --from good", "`lazy` can't be pickled"),
        ("factor", "no snapshot from just before the last cell: `--from "),
        ("a b --as c", "--as renames one"),
        ("a.b", "no variable's name"),
        ("a --from", "Can't read"),
    ):
        assert error in kernel.attempt(f"%recover {line}").error
    assert kernel.value("factor") == 10


EVERYTHING = """
import os, sys, threading, numpy as np
sys.path.append('/dev/shm'); open('/dev/shm/vanishing.py', 'w').write('class Model: pass'); import vanishing
class Point: pass
class Fragile:
    def __reduce__(self): return os.stat, ('/dev/shm/vanishing.py',)
def total(): return len(rows)
rows = [1, 2]; same = {'rows': rows}; point = Point(); model = vanishing.Model()
fragile = Fragile(); lock = threading.Lock(); large = np.arange(50_000_000)
"""


@pytest.mark.full
def test_recover_all_takes_what_can_travel_to_a_bigger_machine(launch):
    kernel = launch(autosnapshot="auto", memory="1G")
    assert "No snapshot is kept from an earlier Python" in kernel.attempt("%recover --all").error
    kernel.run(EVERYTHING)
    kernel.run("%snapshot small")
    failed = kernel.attempt("more = np.ones(100_000_000)")
    assert "%recover --all" in failed.error + failed.stderr
    kernel.manager.update_env(env={"ZEISH_MEMORY": "2G"})
    kernel.restart()
    kernel.run("first = 1")
    lines = kernel.run("%recover --all", timeout=300).stdout.splitlines()
    assert sorted(line.split()[2] for line in lines[1:]) == ["fragile", "lock", "model", "vanishing"]
    assert "Left behind: model (it needs vanishing, which this machine lacks)" in lines
    kernel.run("rows.append(3); more = large + 1")
    assert kernel.value("total(), same['rows'] is rows, type(point) is Point, int(more[-1]), first") == (
        3,
        True,
        True,
        50_000_000,
        1,
    )
    assert "has 1 GiB of memory, not 2 GiB" in kernel.run("%restore small").stderr
