"""The cache, as JupyterLab asks for it."""

from provisioner.client_messages import panel
from server.running import until


def skip(kernel, cells):
    """For a notebook that has one more."""
    sources = [{"code": code, "id": "", "tags": []} for code in [*cells, "'new'"]]
    return panel(kernel, "skip", cells=sources)["done"]


def test_what_a_cell_with_no_snapshot_read_still_counts(launch):
    kernel = launch(autosnapshot="idle")
    (kernel.cwd / "raw.csv").write_text("1")
    cells = ["raw = open('raw.csv').read()", "open('clean.csv', 'w').write(raw)", "x = int(raw)"]
    for request in [kernel.send(code) for code in cells]:
        kernel.wait(request)
    until(lambda: panel(kernel, "watch")["steps"][-1]["saved"])
    assert [bool(row["saved"]) for row in panel(kernel, "watch")["steps"][1:]] == [False, False, True]

    assert skip(kernel, cells).startswith("Skipped cells 1 to 3. Cell 4 runs")
    assert kernel.value("x") == 1
    (kernel.cwd / "raw.csv").write_text("2")
    assert skip(kernel, cells).startswith("Cell 1 runs") and "raw.csv has changed" in skip(kernel, cells)


def test_a_package_that_was_installed_by_hand_is_not_taken_back(launch):
    kernel = launch(autosnapshot="auto")
    cells = ["import importlib.util; has = bool(importlib.util.find_spec('extra'))"]

    kernel.run(cells[0])
    kernel.run("import os, site; os.chdir(site.getsitepackages()[0]); open('extra.py', 'w').close()")
    kernel.run("os.mkdir('extra-1.0.dist-info')")
    assert skip(kernel, cells) == "Cell 1 runs, as the installed packages have changed."
    kernel.restart()
    kernel.run(cells[0])
    kernel.run("has = 'a mistake'")
    assert skip(kernel, cells).startswith("Skipped cell 1.") and kernel.value("has") is True
