"""The day of docs/tutorial.md, whose pictures these are."""

import re
from pathlib import Path

import pytest
from browser.test_history import REWOUND, step, toolbar
from playwright.sync_api import expect

from zeish_kernel.base.deadlines import patience

PAGE = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()
LOAD, TRAIN, FIRST_TRY, SECOND_TRY, SLIP, SLIDER = re.findall(r"```python\n(.*?)\n```", PAGE, re.S)


@pytest.mark.timeout(patience(600))
@pytest.mark.full
def test_a_day_of_work_and_the_next_morning(lab):
    page = lab.page
    page.set_viewport_size({"width": 1100, "height": 720})
    lab.open("wine.ipynb", [LOAD, TRAIN, FIRST_TRY, SLIP, SLIDER])
    lab.command("application:toggle-left-area")
    lab.run("load_wine")
    lab.command("docmanager:save")

    # The tab is closed while one cell runs and another waits.
    for source in ("warm_start", "importances"):
        lab.cell(source).locator(".cm-content").click()
        page.keyboard.press("Control+Enter")
    expect(lab.output("warm_start")).to_contain_text("10 trees")
    page.reload()
    expect(lab.output("warm_start")).to_contain_text(re.compile(r"10 trees\s+20 trees"))
    expect(lab.cell("warm_start").locator(".jp-InputPrompt")).to_have_text("[*]:")
    expect(lab.output("importances")).to_contain_text("0.")
    expect(lab.output("warm_start")).to_have_text(re.compile(r"^(\d0 trees\s*){5}$"))
    expect(page.locator(".jp-CodeCell .jp-InputPrompt")).to_have_text(
        ["[1]:", "[2]:", "[3]:", "[ ]:", "[ ]:"]
    )

    lab.edit("importances", SECOND_TRY)
    lab.cell("load_wine").locator(".cm-content").click()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.get_by_role("menuitem", name="Run All from the First Change").click()
    expect(page.get_by_text("Skipped cells 1 to 2. Cell 3 runs, as it is new or changed")).to_be_visible()
    expect(lab.output("interact")).to_contain_text("3 wines")
    expect(lab.output("warm_start")).to_contain_text("50 trees")
    lab.cell("warm_start").scroll_into_view_if_needed()
    lab.screenshot("tutorial-skip")

    lab.cell("a slip").locator(".cm-content").click()
    lab.cell("a slip").locator("[data-command='zeish:rewind-cell']").click()
    expect(lab.cell("a slip")).to_have_class(REWOUND)
    lab.run("interact")
    expect(lab.output("interact")).to_contain_text("92 wines")
    toolbar(lab, "show-history").click()
    step(lab, "a slip").click()
    expect(page.locator(".zeish-details")).to_contain_text(
        "178 × 14 → DataFrame 3 × 14", timeout=1000 * patience(60)
    )
    page.get_by_title("Hide notification").evaluate_all("buttons => buttons.forEach((one) => one.click())")
    expect(page.get_by_text("Went back to")).to_have_count(0)
    lab.screenshot("tutorial-undo")

    lab.reopen()
    offer = page.get_by_role("region", name="The last kernel")
    expect(offer).to_contain_text(re.compile(r"Today \d.*after \[4\] import ipywidgets"))
    expect(page.get_by_role("option").filter(has_text="a kernel ended here")).to_contain_text(
        "[4] import ipywidgets"
    )
    expect(page.get_by_role("option").filter(has_text="a slip")).to_have_text([re.compile("undone")])
    expect(page.locator(".zeish-rewound")).to_have_count(1)
    lab.screenshot("tutorial-morning")
    offer.get_by_role("button", name="Continue where you left off").click()
    expect(offer).to_have_count(0)
    lab.output("interact").locator(".noUi-handle").press("ArrowRight")
    expect(lab.output("interact")).to_contain_text("83 wines")
    expect(toolbar(lab, "undo")).to_be_enabled()
    lab.screenshot("continued")
