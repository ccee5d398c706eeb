"""JupyterLab goes on after a crash and after Restart Kernel."""

import nbformat
import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.full

CRASH, LOOK = "import ctypes; ctypes.string_at(0)", "print('x is', globals().get('x'))"


def test_a_crash_shows_its_cause_and_cells_run_after_it_and_after_a_restart(lab):
    cells = ["x = 1\n%snapshot before", CRASH, LOOK, "%restore before"]
    lab.open("crash.ipynb", nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)]))
    lab.run("x = 1")
    lab.run(CRASH)
    expect(lab.output(CRASH)).to_contain_text("killed by SIGSEGV")
    lab.page.get_by_role("dialog", name="Kernel Restarting").get_by_role("button", name="Ok").click()
    lab.until_connected()
    lab.run(LOOK)
    expect(lab.output(LOOK)).to_have_text("x is None")
    lab.run("%restore before")
    lab.run(LOOK)
    expect(lab.output(LOOK)).to_have_text("x is 1")

    lab.page.evaluate("async () => { await jupyterapp.shell.currentWidget.sessionContext.restartKernel() }")
    lab.until_connected()
    lab.run(LOOK)
    expect(lab.output(LOOK)).to_have_text("x is None")
