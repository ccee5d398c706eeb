"""An agent's branch, a terminal and a new notebook, as a person meets them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from browser.test_history import HOSTILE, press, shows, step
from playwright.sync_api import expect

from zeish_kernel import Sandbox
from zeish_kernel.base.deadlines import patience

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore:This sandbox runs under")]


def test_a_branch_is_watched_compared_taken_from_inserted_continued_and_deleted(lab):
    lab.open("prices.ipynb", ["prices = [10, -999, 20]", "print(prices)"], kernel="trusting")
    page, details = lab.page, lab.page.locator(".zeish-details")
    shows(lab, "prices = [10", "")
    page.locator(".zeish-status").click()
    with (
        Sandbox.from_notebook(lab.root / "prices.ipynb", branch="fix") as box,
        ThreadPoolExecutor() as threads,
    ):
        box.run_code(f"# {HOSTILE}\nfrom IPython.display import HTML; HTML({HOSTILE + 'odd: -999'!r})")
        waiting = "import os, time\nwhile not os.path.exists('/tmp/go'): time.sleep(0.1)"
        running = threads.submit(box.run_code, waiting)
        expect(step(lab, "import os, time")).to_contain_text("running")
        box.files.write("/tmp/go", "")
        running.result()
        box.run_code("prices = [p for p in prices if p > 0]; mean = sum(prices) / 2; mean")
    step(lab, "from IPython").click()
    expect(details).to_contain_text("odd: -999")
    assert not page.evaluate("window.hacked")
    step(lab, "prices = [p for").click()
    details.get_by_role("button", name="Compare with Present").click()
    expect(details).to_contain_text("From the present to this")
    expect(details.locator("[aria-busy]")).to_have_count(0, timeout=1000 * patience(60))
    lab.screenshot("branch")
    details.get_by_label("Take mean").click()
    expect(step(lab, "%recover mean")).to_contain_text("you are here")
    details.get_by_role("button", name="Insert Cells").click()
    expect(lab.cell("prices = [p for")).to_be_visible()
    shows(lab, "print(prices)", "[10, -999, 20]")
    details.get_by_role("button", name="Continue as It").click()
    press(lab, "Continue")
    expect(step(lab, "prices = [p for")).to_contain_text("you are here")
    shows(lab, "print(prices)", "[10, 20]")
    details.get_by_role("button", name="Delete Branch").click()
    press(lab, "Delete")
    expect(step(lab, "from IPython")).to_contain_text("no snapshot")


def test_a_terminal_and_a_new_notebook_open_from_the_machine(lab):
    lab.open("origin.ipynb", ["x = 1; open('/tmp/x', 'w').write('inside')", "x = 2; print('two')"])
    page = lab.page
    shows(lab, "x = 1", "6")
    shows(lab, "x = 2", "two")
    page.locator(".zeish-status").click()
    step(lab, "x = 1").click()
    page.get_by_role("button", name="New Notebook from Here").click()
    expect(page.get_by_text("The kernel has that step's state").first).to_be_visible(
        timeout=1000 * patience(60)
    )
    lab.edit("# This kernel starts from [1] of origin.ipynb", "print('x is', x)")
    shows(lab, "print('x is'", "x is 1")

    page.get_by_role("menuitem", name="Kernel", exact=True).click()
    page.get_by_role("menuitem", name="Open Terminal in the Machine").click()
    page.locator(".jp-Terminal").click()
    page.keyboard.type("cp /tmp/x seen.txt; exit\n")
    expect(page.locator(".jp-Terminal")).to_have_count(0)
    assert (lab.root / "seen.txt").read_text() == "inside"
