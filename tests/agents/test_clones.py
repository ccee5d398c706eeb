"""Sandboxes that are clones of a notebook, and what its user can do with their work."""

import subprocess
import sys
from pathlib import Path

import pytest
from provisioner.client_messages import panel
from server.running import Server, until

from zeish_kernel import InvalidArgumentException, NotFoundException, Sandbox, SandboxException

pytestmark = pytest.mark.filterwarnings("ignore:This sandbox runs under")
EXAMPLE = Path(__file__).parents[2] / "examples" / "notebook_agent.py"


@pytest.fixture
def notebook(tmp_path):
    (tmp_path / "project").mkdir()
    (path := tmp_path / "project" / "study.ipynb").write_text("{}")
    return path


def branch(kernel, name):
    return [step for step in panel(kernel, "watch")["steps"] if step["branch"] == name]


def files(folder):
    return {path.name: path.read_text() for path in folder.glob("[!.]*.*") if path.suffix != ".ipynb"}


def test_the_example_in_which_a_user_adopts_a_models_fix(template):
    printed = subprocess.check_output([sys.executable, EXAMPLE], text=True)
    said = [line for line in printed.splitlines() if line.startswith(("The mean", "The project"))]
    unfixed, fixed = "The mean price is -387.6", "The mean price is 20.0"
    assert said == [
        unfixed,
        unfixed,
        "The project has clean.csv: False",
        fixed,
        "The project has clean.csv: True",
    ]
    assert (
        "sales: DataFrame 5 × 2" in printed and "--- cell 2 (code)" in printed and "add clean.csv" in printed
    )


def test_a_clone_has_the_notebooks_state_changes_none_of_it_and_leaves_a_branch(launch, notebook):
    folder = notebook.parent
    (folder / "data.csv").write_text("raw")
    (folder / "old.csv").write_text("old")
    kernel = launch(notebook=notebook.name, envs="MINE=yes", outputs="trusted", autosnapshot="auto")
    kernel.run("import os; x = [1]; open('helper.py', 'w').write('users')")
    before, version = files(folder), panel(kernel, "watch")["version"]
    with Sandbox.from_notebook(notebook, branch="try", network="none") as box:
        assert [(one.type, one.shape) for one in box.list_variables() if one.name == "x"] == [("list", "1")]
        assert (
            box.run_code("x, open('helper.py').read(), 'MINE' in os.environ").text == "([1], 'users', False)"
        )
        assert box.run_code("%snapshot mine").error
        box.run_code("x.append(2); open('helper.py', 'a').write(' and agents'); os.remove('old.csv')")
        saved = box.create_snapshot()
        box.files.write("undone.csv", "undone")
        box.restore(saved)
        Sandbox.delete_snapshot(saved.snapshot_id)
        box.commands.run("echo clean > data.csv; echo new > new.csv; echo done")
        box.run_code("y = 5; display({'text/html': '<b>a</b><script>b()</script>'}, raw=True)")
        assert panel(kernel, "watch", version=version)["version"] != version
        with box.fork()[0] as fork:
            fork.run_code("y = 'a try'")
    assert kernel.value("x, open('helper.py').read(), sorted(os.listdir())") == (
        [1],
        "users",
        ["data.csv", "helper.py", "old.csv", "study.ipynb"],
    )
    held = files(folder / "zeish-out" / "study@try")
    assert files(folder) == before and held.keys() == {"helper.py", "data.csv", "new.csv"}

    first, refused, edit, undone, back, command, last, _ = branch(kernel, "try")
    assert back["saved"] and last["names"] == ["try"]
    assert first["parent"] == panel(kernel, "watch")["here"] and refused["outcome"] == "error"
    assert undone["parent"] == back["parent"] == edit["id"] and command["parent"] == back["id"]
    assert panel(kernel, "output", step=command["id"])["outputs"][0]["content"]["text"].startswith("done")
    shown = str(panel(kernel, "output", step=last["id"])["outputs"])
    assert "<iframe" in shown and "<script>" not in shown
    cells = panel(kernel, "cells", step=last["id"])["cells"]
    assert [code[:6] for code in cells] == ["x, ope", "x.appe", "%%bash", "y = 5;"]
    compared = panel(kernel, "compare", newer=last["id"])
    assert {one["name"]: one["verb"] for one in compared["variables"]} == {"x": "changed", "y": "added"}
    kernel.run("%recover y --from try")
    assert kernel.value("x, y") == ([1], 5)

    assert panel(kernel, "restore", step=last["id"]) == {}
    found = (
        "x, open('helper.py').read(), open('data.csv').read(), os.path.exists('old.csv'), os.environ['MINE']"
    )
    assert kernel.value(found) == ([1, 2], "users and agents", "clean\n", False, "yes")
    panel(kernel, "delete_branch", branch="try")
    assert not [path for path in folder.glob("zeish-out/study@try/*.*") if path.is_file()]
    assert [step["id"] for step in branch(kernel, "try")] == [
        one["id"] for one in (first, refused, edit, back, command, last)
    ]
    assert kernel.value(found) == ([1, 2], "users and agents", "clean\n", False, "yes")
    assert files(folder) == {**before, "new.csv": "new\n"}
    kernel.run("%undo")
    assert kernel.value("x, open('helper.py').read(), open('data.csv').read()") == ([1], "users", "raw")
    assert files(folder) == before


@pytest.mark.full
def test_a_busy_a_sleeping_a_renamed_and_an_ended_kernel_can_be_cloned(launch, notebook):
    def x(path=notebook, snapshot=None):
        with Sandbox.from_notebook(path, snapshot) as box:
            return box.run_code("x").text

    with pytest.raises(NotFoundException, match="none has left a state"):
        x()
    kernel = launch(notebook=notebook.name, resume="ask", hibernate_after="5s")
    kernel.run("import os, time; x = 0")
    kernel.run("%snapshot zero")
    kernel.run("pass")
    for mode, expected in (("off", "1"), ("auto", "1")):
        kernel.run(f"%autosnapshot {mode}")
        request = kernel.send(
            f"x += 1; print('busy', flush=True)\nwhile not os.path.exists('{mode}.txt'): time.sleep(0.1)"
        )
        kernel.until_printed(request, "busy")
        assert x() == expected
        (notebook.parent / f"{mode}.txt").touch()
        assert kernel.wait(request).status == "ok"
    until(lambda: not kernel.machines() and panel(kernel, "status")["asleep"])
    assert x() == "2" and not kernel.machines()
    kernel.run("x = 3")
    renamed = notebook.rename(notebook.with_name("other.ipynb"))
    assert x(renamed) == "3"
    with pytest.raises(InvalidArgumentException, match="held"):
        Sandbox.from_notebook(renamed, workspace="direct")
    kernel.stop()
    assert (x(renamed), x(renamed, "zero")) == ("3", "0")
    renamed.rename(notebook)


@pytest.mark.full
def test_no_client_of_a_server_gets_a_clone(launch, notebook):
    local = launch(notebook=notebook.name)
    local.run("%snapshot private")
    (saved,) = [step["saved"] for step in panel(local, "watch")["steps"] if step["names"]]
    with Server() as server:
        assert server.http.post("/sandboxes", json={"notebook": str(notebook)}).status_code == 400
        with pytest.raises(SandboxException, match="No snapshot"):
            Sandbox.create(saved, **server.access)
        remote = launch(notebook="remote.ipynb", env=server.env)
        remote.run("pass")
        assert "isn't on this" in panel(remote, "start_from", ticket=saved)
        with pytest.raises(InvalidArgumentException, match="on this host"):
            Sandbox.from_notebook(notebook.with_name("remote.ipynb"))
        remote.stop()
