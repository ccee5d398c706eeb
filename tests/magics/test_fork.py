import re
import time

from zeish_kernel.base.deadlines import patience

SWEEP = """%%fork --into runs --jobs {jobs} depth in [d for d in (2, 4) if re.match(r"\\d{1}", f"{d}")]
import asyncio, sys
from IPython.display import SVG
await asyncio.sleep(0)
print(f"m{depth}"); print("careful", end="", file=sys.stderr)
display(SVG('<svg xmlns="http://www.w3.org/2000/svg"/>'))
shared.append(depth)
Score(depth * 10, fork_index, shared)
"""


def test_a_sweep_streams_labelled_output_and_returns_values(kernel):
    kernel.run(
        "import collections, re\nScore = collections.namedtuple('Score', 'value index seen')\nshared, jobs = [1], 2"
    )
    run = kernel.run(SWEEP)
    assert sorted(run.stdout.splitlines()) == ["[0] m2", "[1] m4"]
    assert sorted(run.stderr.splitlines()) == ["[0] careful", "[1] careful"]
    assert sum("image/svg+xml" in shown["data"] for shown in run.of("display_data")) == 2
    assert "[1] depth=4" in run.shown and "2 of 2 succeeded" in run.shown and "Score(value=40" in run.shown
    assert run.of("update_display_data")[-1]["data"]["text/plain"] == "2 of 2 clones done"
    fields = "r.index, r.item, r.ok, tuple(r.value), r.error, r.stdout, r.stderr, len(r.results), r.snapshot"
    assert kernel.value(f"[({fields}) for r in runs]") == [
        (0, 2, True, (20, 0, [1, 2]), None, "m2\n", "careful", 2, None),
        (1, 4, True, (40, 1, [1, 4]), None, "m4\n", "careful", 2, None),
    ]
    assert kernel.value("shared, 'depth' in dir(), isinstance(runs[0].value, Score)") == ([1], False, True)
    assert len(kernel.machines()) == 1


FAILURES = """
import os, signal, time
def fail():
    raise ValueError('<b>bad</b>')
def refuse():
    raise RuntimeError('not here')
class Unloadable:
    def __reduce__(self):
        return refuse, ()
bodies = [
    fail,
    lambda: (n for n in []),
    lambda: os._exit(3),
    lambda: open('/proc/sysrq-trigger', 'wb', 0).write(b'c'),
    Unloadable,
    lambda: get_ipython().run_line_magic('snapshot', ''),
    lambda: 'fine',
]
"""


def test_a_clones_failure_is_its_result_and_never_the_parents(kernel):
    kernel.run(FAILURES)
    run = kernel.run("%%fork --jobs 3 body in bodies\nbody()")
    errors = kernel.value("[run.error and f'{run.error.name}: {run.error.value}' for run in forks]")
    expected = [
        "ValueError",
        "can't be pickled",
        "exited with status 3",
        "panicked",
        "can't be read here",
        "inside a clone",
    ]
    for error, text in zip(errors, expected, strict=False):
        assert text in error
    assert errors[-1] is None and kernel.value("forks[-1].value, 'in fail' in forks[0].error.traceback") == (
        "fine",
        True,
    )
    assert re.search(r"^\[0\] .*raise ValueError", run.stderr, re.M), run.stderr
    assert "<b>bad" not in run.of("display_data")[-1]["data"]["text/html"]

    kernel.run("%%fork --timeout 1\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\ntime.sleep(600)")
    assert kernel.value("forks[0].ok, forks[0].error.name") == (False, "TimeoutError")


def test_clones_run_at_once_and_an_interrupt_reaches_every_one(kernel):
    request = kernel.send(
        "%%fork --jobs 3 5\nimport time\ntry:\n"
        "    if fork_index: print('up', flush=True); [time.sleep(1) for _ in range(600)]\n"
        "finally:\n    print('down')\n'done'"
    )
    for index in (1, 2, 3):
        kernel.until_printed(request, f"[{index}] up")
    assert sorted(record.role for record in kernel.machines().values()) == ["clone"] * 3 + ["kernel"]
    kernel.manager.interrupt_kernel()
    run = kernel.wait(request)
    assert run.reply["ename"] == "KeyboardInterrupt" and run.stdout.count("down") == 4
    assert run.of("update_display_data")[-1]["data"]["text/plain"] == "1 of 5 clones done, 4 stopped"
    assert (
        kernel.value("[run.value or run.error.name for run in forks]") == ["done"] + ["KeyboardInterrupt"] * 4
    )
    assert len(kernel.machines()) == 1


PROGRESS = """%%fork bar in [tqdm.tqdm, tqdm.notebook.tqdm]
for n in bar(range(4), mininterval=0):
    while n == 2:
        time.sleep(1)
"""


def test_progress_bars_advance_and_files_left_in_clones_are_named(kernel):
    kernel.run("import time, tqdm.notebook")
    request = kernel.send(PROGRESS)
    kernel.until(lambda m: m["content"].get("data", {}).get("text/plain", "").count("2/4") == 2)
    kernel.manager.interrupt_kernel()
    kernel.wait(request)
    run = kernel.run("%%fork 2\nopen(f'model-{fork_index}.txt', 'w').write('x')")
    assert "Not copied out of the clones: model-0.txt, model-1.txt" in run.stderr


def test_from_forks_a_snapshot_and_keep_carries_the_results_there(kernel):
    kernel.run("base = 10\n%snapshot ten")
    kernel.run("base = 99")
    kernel.run("%%fork --from ten --keep a, b in [(1, 2), (3, 4)]\nbase + a * b")
    assert kernel.value("[run.value for run in forks], base") == ([12, 22], 99)
    assert "[3] %%fork a, b=(3, 4)" in kernel.run("%snapshots").shown
    kernel.run("%restore {forks[1].snapshot}")
    assert kernel.value("a, base, [(run.item, run.value) for run in forks]") == (
        3,
        10,
        [((1, 2), 12), ((3, 4), 22)],
    )
    kernel.run("%%fork n in []\n1")
    assert kernel.value("forks") == []
    deadline = time.monotonic() + patience(30)
    while len(kernel.machines()) > 1 and time.monotonic() < deadline:
        time.sleep(0.1)
    assert len(kernel.machines()) == 1
