"""The extension, used as a person would use it."""

import re

import pytest
from playwright.sync_api import expect

from zeish_kernel import settings
from zeish_kernel.base.deadlines import patience

REWOUND = re.compile("zeish-rewound")
HOSTILE = "<img src=x onerror=window.hacked=1>"


def step(lab, text):
    return lab.page.get_by_role("option").filter(has_text=text).first


def press(lab, label):
    lab.page.locator(".jp-Dialog").get_by_role("button", name=label, exact=True).click()


def toolbar(lab, command):
    """Once it is enabled, which Playwright can't tell of a custom element."""
    button = f"[data-command='zeish:{command}']:not([aria-disabled=true])"
    return lab.page.locator(f".jp-NotebookPanel-toolbar {button}")


def shows(lab, code, text):
    lab.run(code)
    expect(lab.output(code)).to_contain_text(text)


def test_a_mistake_is_found_compared_and_undone(lab):
    mistake = f"rows.clear(); Bad = type({HOSTILE!r}, (), {{}})()"
    stuck = "import signal; signal.signal(2, signal.SIG_IGN); print('stuck')\nwhile True: signal.pause()"
    lab.open("mistake.ipynb", ["%autosnapshot every", "rows = [1, 2, 3]", mistake, "print(rows)", stuck])
    page, details = lab.page, lab.page.locator(".zeish-details")
    for code in ("%autosnapshot", "rows = [1", "rows.clear()"):
        lab.run(code)
    page.locator(".zeish-status").click()
    expect(page.locator(".zeish-status")).to_have_text(
        re.compile(r"Emulated · memory \d+ MiB of 2 GiB · snapshots \d")
    )
    expect(step(lab, "rows.clear()")).to_contain_text("you are here")

    page.keyboard.press("ArrowDown")
    expect(details).to_contain_text("list 3 = [1, 2, 3] → list 0 = []", timeout=1000 * patience(60))
    expect(details).to_contain_text(f"Bad {HOSTILE}")
    assert not page.evaluate("window.hacked")
    for key in ("c", "End"):
        page.keyboard.press(key)
    expect(details).to_contain_text("From the kernel's start to [3]")
    expect(details).to_contain_text("+rows")
    for key in ("c", "ArrowUp", "F2"):
        page.keyboard.press(key)
    page.locator(".jp-Dialog input").fill("good")
    press(lab, "Name")
    page.get_by_label("Search the steps").fill("good")
    expect(page.get_by_role("listbox", name="Steps").get_by_role("option")).to_have_text(
        [re.compile(r"\[2\] rows = .*good")]
    )
    page.get_by_label("Search the steps").fill("")

    toolbar(lab, "undo").click()
    expect(lab.cell("rows.clear()")).to_have_class(REWOUND)
    shows(lab, "print(rows)", "[1, 2, 3]")
    page.get_by_role("menuitem", name="Kernel", exact=True).click()
    page.get_by_role("menuitem", name="Redo Undone Effect").click()
    expect(lab.cell("rows.clear()")).not_to_have_class(REWOUND)
    expect(lab.cell("print(rows)")).to_have_class(REWOUND)

    lab.cell("signal.pause").locator(".cm-content").click()
    page.keyboard.press("Control+Enter")
    expect(lab.output("signal.pause")).to_contain_text("stuck")
    lab.command("docmanager:save")
    page.reload()
    toolbar(lab, "show-history").click()
    expect(step(lab, "signal.pause")).to_contain_text("running")
    lab.cell("rows = [1").locator(".cm-content").click()
    lab.cell("rows = [1").locator("[data-command='zeish:rewind-cell']").click()
    press(lab, "Stop and Go")
    expect(step(lab, "The kernel's start")).to_contain_text("you are here")
    step(lab, "signal.pause").click()
    expect(details).to_contain_text("inside a cell that ignores interrupts")
    step(lab, "rows.clear()").click()
    page.keyboard.press("Delete")
    press(lab, "Delete")
    expect(details).to_contain_text("This step has no snapshot")
    page.locator(".zeish-panel").get_by_text("Restore", exact=True).click()
    expect(page.locator(".jp-Dialog")).to_contain_text("runs [3] again, which repeats its side effects")
    press(lab, "Replay")
    expect(lab.cell("rows.clear()")).not_to_have_class(REWOUND)
    expect(lab.cell("rows.clear()")).to_have_class(re.compile("zeish-differs"))
    shows(lab, "print(rows)", "[]")

    page.get_by_role("menuitem", name="Help", exact=True).click()
    page.get_by_role("menuitem", name="%zeish").click()
    expect(page.locator(".jp-Dialog")).to_contain_text("%recover NAME")


def test_cells_run_after_an_undo_during_input(lab):
    lab.open("input.ipynb", ["x = 'kept'", "x = input('name?')", "print(x)"])
    lab.run("x = 'kept'")
    lab.cell("input(").locator(".cm-content").click()
    lab.page.keyboard.press("Control+Enter")
    expect(lab.output("input(")).to_contain_text("name?")
    toolbar(lab, "undo").click()
    press(lab, "Stop and Go")
    expect(lab.cell("input(")).to_have_class(REWOUND)
    shows(lab, "print(x)", "kept")


@pytest.mark.full
def test_a_forks_table_sorts_after_a_reload_and_marks_the_clone_that_is_chosen(lab):
    body = (
        "chosen = n; open('model.txt', 'w').close()\n{'n': n, 'loss': __import__('numpy').float64(-90 / n)}"
    )
    lab.open("fork.ipynb", [f"%%fork --keep n in [9, 0, 10, 100]\n{body}", "print('clone', chosen)"])
    lab.run("%%fork")
    lab.command("docmanager:save")
    lab.page.reload()
    table = lab.output("%%fork").locator(".zeish-fork")
    table.get_by_role("button", name="loss").click()
    expect(table.locator("tr td:nth-child(4)")).to_have_text(["-0.9", "-9.0", "-10.0", ""])
    table.get_by_role("button", name="Continue as this one").nth(1).click()
    expect(table.get_by_role("row").filter(has_text="continued as this one")).to_contain_text("n=10")
    expect(lab.output("%%fork")).not_to_contain_text("Not copied out")
    lab.command("zeish:show-history")
    expect(lab.page.locator(".zeish-here")).to_contain_text("[1] %%fork n=10")
    shows(lab, "print('clone'", "clone 10")
    assert (lab.root / "model.txt").exists()
    lab.screenshot("fork-table")


@pytest.mark.full
def test_a_step_shows_its_output_gives_back_a_variable_and_asks_before_it_takes_a_name(lab):
    long = (
        f"rows = [1, 2, 3]; display({{'text/html': '<b>made</b>{HOSTILE}'}}, raw=True)  # {'long ' * 40}end"
    )
    cells = [long, "rows = None\n%snapshot taken", "print('rows', rows)", "back = 1\n%restore taken"]
    lab.open("steps.ipynb", cells)
    page, details = lab.page, lab.page.locator(".zeish-details")
    lab.run("rows = [1"), lab.run("rows = None")
    lab.command("docmanager:save")
    lab.run("print('rows'")
    lab.command("zeish:show-history")
    step(lab, "print('rows'").click()
    expect(details).to_contain_text("No variable, file or package differs", timeout=1000 * patience(60))
    toolbar(lab, "undo").click()
    expect(page.get_by_text("Went back to after cell [2]. Undid [3] print('rows', rows)")).to_be_visible()
    expect(step(lab, "print('rows'")).to_contain_text("undone")
    expect(details.locator(".zeish-output")).to_contain_text("rows None")

    step(lab, "rows = [1").click()
    expect(step(lab, "rows = [1")).to_have_attribute("title", long)
    expect(details.locator(".zeish-output iframe")).to_have_count(1)
    details.get_by_label("Bring back rows").click()
    expect(page.get_by_text("rows is back")).to_be_visible()
    lab.screenshot("bring-back")
    shows(lab, "print('rows'", "rows [1, 2, 3]")
    assert not page.evaluate("window.hacked")

    step(lab, "rows = [1").click()
    for answer in ("Cancel", "Move"):
        page.locator(".zeish-panel").get_by_text("Name", exact=True).click()
        page.locator(".jp-Dialog input").fill("taken")
        press(lab, "Name")
        expect(page.locator(".jp-Dialog")).to_contain_text("It names the state after cell [2]")
        press(lab, answer)
    expect(step(lab, "rows = None")).to_contain_text("taken~1")

    lab.run("%restore taken")
    expect(step(lab, "rows = [1")).to_contain_text("you are here")
    expect(lab.cell("%restore taken")).not_to_have_class(REWOUND)
    expect(step(lab, "back = 1")).not_to_contain_text(re.compile("stopped|undone"))


INTERACT = """
import time, ipywidgets
def draw(n=(0, 9)):
    time.sleep(slow)
    print(f"drawn for {n}")
slow = 0
ipywidgets.interact(draw);
"""


@pytest.mark.full
def test_widgets_come_back_after_a_redo_a_restore_in_mid_redraw_and_a_new_kernel(lab):
    lab.open("widgets.ipynb", [INTERACT, "slow = 2\n%snapshot four", "%restore four"])
    widget = lab.output("interact(draw)")

    def works():
        expect(widget.locator(".widget-readout")).to_have_text("4")
        expect(widget).to_contain_text("drawn for 4")
        widget.locator(".noUi-handle").press("ArrowLeft")
        expect(widget).to_contain_text("drawn for 3")

    lab.run("interact(draw)")
    expect(widget).to_contain_text("drawn for 4")
    lab.run("%snapshot four")
    lab.cell("interact(draw)").locator(".cm-content").click()
    lab.cell("interact(draw)").locator("[data-command='zeish:rewind-cell']").click()
    expect(widget.locator(".noUi-handle")).to_have_count(0)
    toolbar(lab, "redo").click()
    works()

    lab.command("zeish:show-history")
    step(lab, "slow = 2").click()
    for _ in range(4):
        widget.locator(".noUi-handle").press("ArrowRight")
    lab.page.locator(".zeish-panel").get_by_text("Restore", exact=True).click()
    expect(step(lab, "slow = 2")).to_contain_text("you are here")
    expect(lab.page.get_by_text("Restoring four")).to_have_count(0)
    works()

    lab.reopen()
    lab.run("%restore four")
    works()


@pytest.mark.full
def test_a_contained_diagram_follows_the_theme(lab):
    lab.open("diagram.ipynb", ["from sklearn.linear_model import Ridge\nRidge()"])
    lab.run("Ridge()")
    body = lab.output("Ridge()").frame_locator("iframe").frame_locator("iframe").locator("body")
    for theme in lab.themes():
        lab.run("Ridge()")
        expect(body).to_have_css("color", "rgb(255, 255, 255)" if theme == "dark" else "rgb(0, 0, 0)")
        expect(body.locator(".sk-top-container")).to_be_visible()
        # Not the diagram's own class: its script asks once, and may do so before the browser has told the frame.
        assert body.evaluate(f"matchMedia('(prefers-color-scheme: {theme})').matches")
        lab.screenshot(f"diagram-{theme}")


@pytest.mark.full
def test_notebook_7_marks_an_undone_cell_whose_number_a_restart_has_repeated(lab):
    lab.open("seven.ipynb", ["%snapshot", "x = 1"], route="notebooks/{name}")
    lab.run("%snapshot")
    lab.run("x = 1")
    lab.page.evaluate("async () => { await jupyterapp.shell.currentWidget.sessionContext.restartKernel() }")
    lab.until_connected()
    lab.run("%snapshot"), lab.run("x = 1")
    toolbar(lab, "show-history").click()
    expect(step(lab, "x = 1")).to_contain_text("you are here")
    toolbar(lab, "undo").click()
    expect(lab.cell("x = 1")).to_have_class(REWOUND)
    lab.screenshot("notebook-7")


@pytest.mark.full
def test_another_kernels_notebook_shows_nothing_of_it(lab):
    lab.open("local.ipynb", [], kernel="python3")
    assert lab.page.evaluate("jupyterapp.commands.hasCommand('zeish:undo')")
    expect(
        lab.page.locator("[data-command^='zeish:'], [data-id=zeish-history], .zeish-status").filter(
            visible=True
        )
    ).to_have_count(0)


@pytest.mark.full
def test_held_changes_are_shown_applied_discarded_and_granted(lab):
    (lab.root / "held").mkdir()
    (model := lab.root / "held/model.py").write_text("N = 1\n")
    cells = [
        f"%%writefile model.py\nN = {HOSTILE!r}",
        "open('run.sh', 'w').close()",
        "open('later.py', 'w').close()",
    ]
    lab.open("held/held.ipynb", cells)
    page, held = lab.page, lab.page.get_by_label("Held changes")
    for code in ("%%writefile", "run.sh"):
        lab.run(code)
    expect(page.locator(".zeish-status")).to_contain_text("2 held")
    page.locator(".zeish-status").click()
    expect(held).to_contain_text("it changes a file of yours")
    lab.screenshot("held")

    held.get_by_role("button", name="change model.py").click()
    expect(page.locator(".zeish-diff")).to_contain_text(f"+N = {HOSTILE!r}")
    lab.screenshot("held-diff")
    press(lab, "Apply")
    expect(held).to_contain_text("Held Changes (1)")
    assert model.read_text() == f"N = {HOSTILE!r}\n" and not page.evaluate("window.hacked")

    held.get_by_role("button", name="Trust Project").click()
    press(lab, "Trust")
    expect(held.get_by_role("button", name="Trust Project")).to_have_count(0)
    assert settings.load(model.parent).workspace == "direct" != settings.load(lab.root).workspace
    lab.run("later.py")
    held.get_by_role("button", name="Discard All").click()
    press(lab, "Discard")
    expect(held).to_be_hidden()
    assert [(model.parent / name).exists() for name in ("later.py", "run.sh")] == [True, False]
