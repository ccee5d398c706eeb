"""The files of a notebook's clone."""

import pytest
from workspace.plain_guest import files_under, tree_of


@pytest.fixture
async def pair(root, plain_kernel):
    (root / "data.csv").write_text("v1")
    user = await plain_kernel()
    return user, await plain_kernel(clone_of=user)


async def test_no_restore_of_a_clone_writes_the_project_whatever_its_guest_says(root, pair):
    _, clone = pair
    first = clone.guest.replica.record.base["data.csv"][0]
    await clone.write("data.csv", content=b"v2")
    clone.settle(apply=True)
    await clone.sync()
    await clone.write("data.csv", content=b"v3")
    (saved := clone.snapshot()).replica.record.base["data.csv"][0] = first
    await clone.restore(saved)
    assert (root / "data.csv").read_text() == "v2"


async def test_deleting_a_branch_spares_another_notebooks_of_that_name(root, pair, plain_kernel):
    user, clone = pair
    other = await plain_kernel(clone_of=await plain_kernel(notebook="other.ipynb"))
    await clone.write("a.csv")
    await other.write("b.csv")
    await user.workspace.discard_branch("nb", "fix")
    assert user.held()["b.csv"].why == "a clone of a notebook made it: other@fix"
    assert files_under(root) == {"data.csv", "zeish-out/other@fix/b.csv"}


async def test_what_the_user_continues_as_is_held_once_and_can_be_continued_as_again(root, pair):
    user, clone = pair
    before = user.snapshot()
    await clone.write("data.csv", "new/a.csv", content=b"agent")
    saved = clone.snapshot()
    for _ in range(2):
        await user.restore(before)
        assert tree_of(root) == tree_of(user.here) == {"data.csv": b"v1"}
        await user.restore(saved)
        assert files_under(root) == {"data.csv", "new/a.csv", "zeish-out/nb/data.csv"}
        await clone.sync()
        assert tree_of(clone.here) == tree_of(user.here)
    user.settle(apply=True)
    assert tree_of(root) == {"data.csv": b"agent", "new": "folder", "new/a.csv": b"agent"}


@pytest.mark.parametrize("ending", ["apply", "undo"])
async def test_continuing_brings_back_no_change_that_was_over(root, pair, ending):
    user, clone = pair
    before = clone.snapshot()
    await clone.write("data.csv", "new.csv", content=b"agent")
    clone.settle(apply=True) if ending == "apply" else await clone.restore(before)
    await clone.sync()
    await user.sync()
    for name in ("data.csv", "new.csv"):
        (root / name).write_text("the user's")
    await clone.sync()
    saved = clone.snapshot()
    (root / "data.csv").write_text("the user's again")
    (root / "new.csv").unlink()
    await user.restore(saved)
    assert tree_of(root) == tree_of(user.here) == {"data.csv": b"the user's again"} and not user.held()


async def test_a_clone_can_delete_what_its_notebook_holds(root, pair):
    user, clone = pair
    await user.write("helper.py", content=b"mine")
    await clone.sync()
    before = clone.snapshot()
    for _ in range(2):
        await clone.restore(before)
        (clone.here / "helper.py").unlink()
        await clone.sync(), await user.sync(), await clone.sync()
        assert not (clone.here / "helper.py").exists() and (user.here / "helper.py").read_text() == "mine"
        assert "delete helper.py" in (await clone.workspace.report(clone.guest, ""))[-1]
    await user.restore(clone.snapshot())
    assert not (user.here / "helper.py").exists() and not user.held()


async def test_a_sessions_next_start_keeps_what_it_wrote_after_its_last_save(root, plain_kernel):
    kernel = await plain_kernel()
    saved = kernel.snapshot()
    await kernel.write("result.csv")
    kernel.workspace.start_rewinds = False
    await kernel._move_to(saved.copy_to(next(kernel.disks)), "start")
    assert (root / "result.csv").exists() and (kernel.here / "result.csv").exists()
    await kernel.restore(saved)
    assert not (root / "result.csv").exists()
