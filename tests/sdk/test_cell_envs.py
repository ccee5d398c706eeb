"""A cell's `envs` are in no copy of the machine that is asked for during that cell."""

import contextlib
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from sdk.cells import UNTIL_GO, begin

from zeish_kernel import Sandbox

pytestmark = pytest.mark.full

ENVS = {"TOKEN": "for-one-cell", "MODE": "the cell's"}
SEEN = "os.environ.get('TOKEN'), os.environ.get('MODE')"


@pytest.fixture
def box(where):
    with Sandbox.create(timeout=0, magics=True, envs={"MODE": "usual"}) as box:
        box.run_code("import os, time")
        yield box
        for snapshot in list(box.list_snapshots()):
            Sandbox.delete_snapshot(snapshot.snapshot_id)


def holders(box):
    """The processes that were started with the variable."""
    return box.commands.run("grep -ls for-one-cel[l] /proc/[0-9]*/environ; true").stdout.split()


def test_a_magic_in_the_cell_leaves_them_behind(box):
    assert not box.run_code(f"%%fork\n{SEEN}", envs=ENVS).error
    assert box.run_code("forks[0].value").text == "(None, 'usual')"

    look = "'for-one-cell' in repr(get_ipython().kernel.get_parent('shell')['metadata'])"
    cell = f"try:\n    %snapshot inside\nfinally:\n    unwinding = {SEEN}\n{SEEN}, {look}"
    assert box.run_code(cell, envs=ENVS).text == repr((*ENVS.values(), False))
    (saved,) = box.list_snapshots()
    with Sandbox.create(saved.snapshot_id, envs={"MODE": "the copy"}) as copy:
        assert copy.run_code(f"{SEEN}, unwinding").text == "(None, 'the copy', (None, 'the copy'))"


def test_copies_wait_for_the_cell_in_any_context(box):
    other = box.create_code_context()
    box.run_code("import os, time", context=other)

    def snapshot_by_magic():
        box.run_code("%snapshot magic")
        return Sandbox.create(list(box.list_snapshots())[-1].snapshot_id)

    for context, copy in [
        (None, lambda: box.fork()[0]),
        (other, lambda: Sandbox.create(box.create_snapshot().snapshot_id)),
        (other, snapshot_by_magic),
    ]:
        with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
            cell = begin(pool, box, f"{UNTIL_GO}; {SEEN}", context=context, envs=ENVS)
            try:
                assert holders(box)
                copying = pool.submit(copy)
                wait([copying], timeout=2)  # a chance to overtake the cell
            finally:
                box.files.write("go", "")
            clone = stack.enter_context(copying.result())
            assert cell.result().text == repr(tuple(ENVS.values()))
            assert not holders(clone)
            assert clone.run_code("os.environ.get('TOKEN')", context=context).text is None


def test_an_automatic_snapshot_gives_a_cell_that_runs_on_without_them(template):
    cell = (
        f"import os, time\nprint(flush=True)\nwhile not os.path.exists('go'): time.sleep(0.1)\nseen = {SEEN}"
    )
    with Sandbox.create(timeout=0, magics=True, autosnapshot="every") as box, ThreadPoolExecutor() as pool:
        other = box.create_code_context()
        running = begin(pool, box, cell, context=other, envs=ENVS)
        for code in ("x = 1", "x = 2", "%undo"):
            assert not box.run_code(code).error
        assert "restored" in running.result().error.value
        box.files.write("go", "")
        assert box.run_code("seen", context=other).text == "(None, None)"
