"""Which generators differ between clones."""

import pytest

MAKE = """
import random, sqlite3, numpy as np, pandas as pd
from types import SimpleNamespace
deep = [SimpleNamespace(rng=np.random.default_rng({0}))]
sequence = np.random.SeedSequence({0})
legacy, own, twin = np.random.RandomState({0} and 7), random.Random({0}), random.Random({0})
random.seed({0}); np.random.seed({0} and 42)
saved = np.random.get_state(), random.getstate(); np.random.seed(0); random.seed(0)  # as a library may
np.random.set_state(saved[0]); random.setstate(saved[1])
legacy.normal(), own.gauss(0, 1), twin.gauss(0, 1)  # each now holds a second number back
def draw():
    return (
        deep[0].rng.random(), deep[0].rng.spawn(1)[0].random(), legacy.normal(), own.gauss(0, 1), random.random(),
        np.random.default_rng(sequence.spawn(1)[0]).random(),
        float(pd.Series(range(1000)).sample(1000, replace=True).mean()),
    )
"""


def forked(kernel, line, body="draw()"):
    kernel.run(f"%%fork {line}\n{body}")
    return kernel.value("[run.value for run in forks]")


def distinct(draws):
    return {len(set(column)) for column in zip(*draws, strict=True)}


def test_what_nobody_seeded_differs_and_a_fork_of_n_gives_repeatable_streams(kernel):
    kernel.run(MAKE.format(None))
    body = "*draw(), sqlite3.connect(':memory:').execute('SELECT random()').fetchone()[0]"
    kernel.run(body)
    assert distinct(forked(kernel, "item in 'ab'", body)) == {2}

    kernel.run(MAKE.format(2**100))
    first = forked(kernel, "2")
    assert distinct([*first, kernel.value("draw()")]) == {3}
    kernel.run(MAKE.format(2**100))
    assert forked(kernel, "1") == first[:1]
    assert forked(kernel, "item in 'a'") == [kernel.value("draw()")]


@pytest.mark.full
def test_a_restore_rewinds_them_and_twins_stay_in_step(kernel):
    kernel.run(MAKE.format(None))
    kernel.run("%snapshot before")
    drawn = kernel.value("draw()")
    kernel.run("%restore before")
    assert kernel.value("draw()") == drawn
    kernel.run(MAKE.format(1) + "jumped = np.random.Generator(np.random.PCG64(1).jumped())")
    assert forked(kernel, "item in 'a'", "jumped.random()") == [kernel.value("jumped.random()")]
    assert forked(kernel, "2", "own.random() == twin.random()") == [True, True]


WORKERS = """
import multiprocessing, random, numpy as np
from joblib.externals.loky import get_reusable_executor
def both(): return random.random(), float(np.random.rand())
def seed(): random.seed(1); np.random.seed(1)
loky, pools = get_reusable_executor(1, timeout=3600), [multiprocessing.get_context("fork").Pool(1)]
spawned = multiprocessing.get_context("spawn").Pool(1)
def everywhere(job): return loky.submit(job).result(), pools[0].apply(job)
def draw(): return (*sum(everywhere(both), ()), spawned.apply(eval, ["__import__('random').random()"]))
draw()
"""


@pytest.mark.full
def test_workers_that_outlive_a_cell_follow_the_same_rules(kernel):
    kernel.run(WORKERS, timeout=300)
    assert distinct(forked(kernel, "item in 'ab'")) == {2}
    kernel.run("everywhere(seed)")
    streams = [draws[:4] for draws in forked(kernel, "2")]
    assert distinct(streams) == {2} and forked(kernel, "1")[0][:4] == streams[0]
    assert forked(kernel, "item in 'a'")[0][:4] == kernel.value("draw()")[:4]
