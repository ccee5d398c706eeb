"""What a cell makes for the browser: a picture beside the notebook, and a web server's page."""

import nbformat
import pytest
from forwarded import SERVER
from nbformat.v4 import new_code_cell, new_markdown_cell
from playwright.sync_api import expect

pytestmark = pytest.mark.full

SAVE = "from PIL import Image; Image.new('RGB', (31, 7)).save('plot.png')"


def test_a_saved_picture_shows_and_a_forwarded_page_gets_no_cookie_of_jupyters(lab):
    cells = [new_code_cell(SAVE), new_code_cell(f"{SERVER.strip()}\n%forward 8501"), new_markdown_cell("")]
    lab.open("project.ipynb", nbformat.v4.new_notebook(cells=cells))
    lab.run_all()
    lab.page.evaluate(
        "jupyterapp.shell.currentWidget.model.cells.get(2).sharedModel.setSource('![ours](plot.png)')"
    )
    expect(lab.page.get_by_alt_text("ours")).to_have_js_property("naturalWidth", 31)

    assert lab.page.context.cookies(lab.url)
    with lab.page.context.expect_page() as opened:
        lab.page.get_by_role("link", name=".localhost").click()
    expect(opened.value.locator("body")).to_have_text("first None")
    assert opened.value.evaluate("window.opener") is None
