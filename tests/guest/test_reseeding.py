"""Which of NumPy's generators a copy reseeds, however they were put together."""

import json
import subprocess
import sys

from hypothesis import example, given, settings
from hypothesis import strategies as st

# In a Python of its own, since the watching patches `random` and NumPy.
PROGRAM = """
import copy, gc, json, sys
from zeish_guest.shell import randomness
randomness.watch_seeding()
import numpy as np

def make(seed, source, kind, front, then):
    sequence = np.random.SeedSequence(seed)
    start = {"seed": seed, "sequence": sequence, "child": sequence.spawn(1)[0]}[source]
    generator = getattr(np.random, front)(getattr(np.random, kind)(start))
    generator.normal()  # a RandomState now holds a second number back
    if then == "collect":  # which reorders the collector's lists
        gc.collect()
    elif then == "freeze":
        randomness.before_freeze()
        gc.freeze()
    elif then == "crowd":
        crowd.extend(np.random.default_rng() for _ in range(100))
    return generator

crowd = []
made = [make(*recipe) for recipe in json.loads(sys.argv[1])]
for copies in range(2):
    parents = [copy.deepcopy(each).normal() for each in made]
    randomness.reseed()
    print(json.dumps([each.normal() == theirs for each, theirs in zip(made, parents)]))
"""
recipes = st.tuples(
    st.sampled_from([None, 7]),
    st.sampled_from(["seed", "sequence", "child"]),
    st.sampled_from(["PCG64", "PCG64DXSM", "Philox", "MT19937", "SFC64"]),
    st.sampled_from(["Generator", "RandomState"]),
    st.sampled_from(["nothing", "collect", "freeze", "crowd"]),
)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(recipes, min_size=1, max_size=8))
@example([(None, source, "PCG64", "Generator", "nothing") for source in ("sequence", "child")])
@example([(None, "seed", "MT19937", "RandomState", "nothing")])
def test_only_the_seeded_go_on_as_in_the_parent_and_so_in_a_copy_of_the_copy(made):
    lines = subprocess.check_output([sys.executable, "-c", PROGRAM, json.dumps(made)]).splitlines()
    assert list(map(json.loads, lines)) == [[seed is not None for seed, *_ in made]] * 2
