"""%diff and %recover."""

import re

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
