import re
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect

from zeish_kernel.base.deadlines import patience

TOUR = Path(__file__).parents[2] / "notebooks" / "tour.ipynb"


@pytest.mark.timeout(patience(600))
@pytest.mark.full
def test_the_tour_runs_and_its_slider_outlives_a_restore(lab):
    lab.open("tour.ipynb", nbformat.read(TOUR, 4))
    lab.command("application:toggle-left-area")
    lab.run_all()
    expect(lab.output("%snapshots")).to_contain_text("loaded")
    expect(lab.page.locator(".jp-OutputArea iframe")).to_have_count(0)
    expect(lab.page.get_by_text("569 rows; the file exists: True")).to_be_visible()
    expect(lab.output("%diff")).to_contain_text("DataFrame 569 × 31 → DataFrame 10 × 31")
    expect(lab.cell("df = df.head(10)")).to_have_class(re.compile("zeish-rewound"))
    expect(lab.output("%%fork")).to_contain_text("3 of 3 succeeded")
    expect(lab.output("%%fork").locator("img")).to_have_count(3)

    widget = lab.output("IntSlider")

    def slide(key):
        """The count that the kernel answers with."""
        widget.locator(".noUi-handle").press(key)
        answer = widget.get_by_text("of 569 tumours")
        expect(answer).not_to_contain_text("173")
        return int(answer.text_content().split()[0])

    expect(widget).to_contain_text("173 of 569 tumours")
    assert slide("ArrowRight") < 173
    lab.command("zeish:show-history")
    edge = lab.page.locator(".zeish-panel").bounding_box()["x"] - 4
    lab.page.mouse.move(edge, 400)
    lab.page.mouse.down()
    lab.page.mouse.move(edge - 130, 400)
    lab.page.mouse.up()
    lab.page.get_by_role("option").filter(has=lab.page.get_by_text("loaded", exact=True)).click()
    lab.page.keyboard.press("Enter")
    expect(widget.locator(".widget-readout")).to_have_text("15")
    expect(widget).to_contain_text("173 of 569 tumours")
    assert slide("ArrowLeft") > 173

    lab.run("%snapshots")
    expect(lab.output("%snapshots")).to_contain_text("you are here")
    lab.page.get_by_role("option").filter(has_text="df = df.head(10)").click()
    expect(lab.page.locator(".zeish-details")).to_contain_text(
        "/tmp/tumours.csv", timeout=1000 * patience(60)
    )
    colours = set()
    for theme in lab.themes():
        badge = lab.output("%snapshots").get_by_text("loaded", exact=True)
        colours.add(badge.evaluate("badge => getComputedStyle(badge).color"))
        lab.page.get_by_role("heading", name="Make a mistake").last.evaluate(
            "title => title.scrollIntoView()"
        )
        lab.screenshot(f"tour-{theme}")
        lab.output("%%fork").locator(".zeish-fork").scroll_into_view_if_needed()
        lab.screenshot(f"fork-{theme}")
    assert len(colours) == 2, "the views don't follow the theme"
