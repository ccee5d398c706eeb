from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect

from zeish_kernel.base.deadlines import patience

TOUR = Path(__file__).parents[2] / "notebooks" / "tour.ipynb"


@pytest.mark.timeout(patience(600))
def test_the_tour_runs_and_its_slider_outlives_a_restore(lab):
    lab.open("tour.ipynb", nbformat.read(TOUR, 4))
    lab.run_all()
    expect(lab.output("%snapshots")).to_contain_text("loaded")
    expect(lab.page.locator(".jp-OutputArea iframe")).to_have_count(0)
    expect(lab.page.get_by_text("569 rows; the file exists: True")).to_be_visible()
    expect(lab.output("%%fork")).to_contain_text("3 of 3 succeeded")
    expect(lab.output("%%fork").locator("img")).to_have_count(3)

    lab.output("%snapshots").scroll_into_view_if_needed()
    lab.screenshot("tour")

    widget = lab.output("IntSlider")

    def slide(key):
        """The count that the kernel answers with."""
        widget.locator(".noUi-handle").press(key)
        answer = widget.get_by_text("of 569 tumours")
        expect(answer).not_to_contain_text("173")
        return int(answer.text_content().split()[0])

    expect(widget).to_contain_text("173 of 569 tumours")
    assert slide("ArrowRight") < 173
    lab.run("%restore loaded")
    expect(widget.locator(".widget-readout")).to_have_text("15")
    expect(widget).to_contain_text("173 of 569 tumours")
    assert slide("ArrowLeft") > 173

    lab.run("%snapshots")
    expect(lab.output("%snapshots")).to_contain_text("you are here")
    colours = set()
    for theme in ("Light", "Dark"):
        lab.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        expect(lab.page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme}")
        expect(lab.page.locator("#jupyterlab-splash")).to_have_count(0)
        badge = lab.output("%snapshots").get_by_text("loaded", exact=True)
        colours.add(badge.evaluate("badge => getComputedStyle(badge).color"))
        lab.output("%snapshots").scroll_into_view_if_needed()
        lab.screenshot(f"tour-{theme.lower()}")
    assert len(colours) == 2, "the views don't follow the theme"
