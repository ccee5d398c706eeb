"""The cache's verdicts, against running the same cells again in a model of a project."""

import itertools
from random import Random

import pytest

from zeish_kernel.workspace import inputs
from zeish_kernel.workspace.inputs import Listing

ROOT = "/home/me/project"
FILES = ["a.csv", "b.csv", "data/a.csv", "data/c.csv", "out/a.csv"]
ACTS = ["read", "read", "exists", "list", "write", "write", "append", "remove"]


class Project:
    def __init__(self, files):
        self.files = dict(files)
        """By path: a version, which tells its content too."""

    def listing(self):
        return Listing(ROOT, {"data": "d40755", "out": "d40755", **self.files})

    def run(self, cell, random):
        """What the cell saw, and its inputs."""
        before, listing, saw, lookups = dict(self.files), self.listing(), [], []
        for act, path in cell:
            folder = path.rpartition("/")[0]
            how = {"exists": "look", "remove": "look", "write": "write"}.get(act, "open")
            named = folder or "." if act == "list" else path
            lookups.append(
                (how, random.choice([named, f"./{named}", f"{ROOT}/{named}", f"../project/{named}"]))
            )
            if act == "list":
                saw.append(sorted(one for one in self.files if one.rpartition("/")[0] == folder))
            elif act in ("exists", "remove"):
                saw.append(path in self.files)
            elif act != "write":
                saw.append(self.files.get(path, "").rpartition(".")[0])
            if act in ("write", "append"):
                self.files[path] = f"1.{hash(str(saw))}.{random.getrandbits(60)}"
            elif act == "remove":
                self.files.pop(path, None)
        wrote = {p: self.files.get(p, "") for p in FILES if self.files.get(p) != before.get(p)}
        known = lookups if random.random() < 0.9 else None
        return saw, inputs.gather(listing, known, [ROOT], wrote, "study.ipynb")


@pytest.mark.parametrize("seed", range(20))
def test_a_cell_is_skipped_only_if_running_it_would_show_and_leave_the_same(seed):
    random, skipped, edits = Random(seed), 0, itertools.count()
    for _ in range(100):
        project = Project({path: f"0.{next(edits)}.0" for path in random.sample(FILES, 3)})
        cells = [
            [(random.choice(ACTS), random.choice(FILES)) for _ in range(random.randrange(3))]
            for _ in range(4)
        ]
        saw, steps = zip(*(project.run(cell, random) for cell in cells), strict=True)
        for path in random.sample(FILES, random.randrange(2)):
            project.files.pop(path, None)
            if random.random() < 0.7:
                project.files[path] = f"0.{next(edits)}.0"
        again = Project(project.files)
        for at, verdict in enumerate(inputs.verdicts(steps, project.listing(), "study.ipynb")):
            sees = again.run(cells[at], random)[0]
            if not verdict:
                skipped += 1
                assert sees == saw[at] and again.files.keys() == project.files.keys(), (cells, at)
    assert skipped > 50
