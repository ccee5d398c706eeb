"""One notebook tries to run script in the page. With `trusted` it does, which shows that the attempts are real."""

import nbformat
import pytest
from playwright.sync_api import expect

SETUP = """
import ipywidgets as w
from IPython.core import page
from traitlets import Unicode
from IPython.display import *

def mark(name): return f"top.ran.add(`{name}`)"
def image(name): return f'<img src="data:," onerror="{mark(name)}">'
"""
ATTEMPTS = {
    "javascript": "Javascript(mark(name))",
    "script": "HTML(f'<script>{mark(name)}</script>')",
    "handler": "HTML(image(name))",
    "hidden-handler": """HTML(image(name).replace('<img ', '<img alt=">" '))""",
    "iframe": """HTML(f'<iframe srcdoc="<script>{mark(name)}</script>"></iframe>')""",
    "inline-svg": """HTML(f'<svg><image href="data:," onerror="{mark(name)}"/></svg>')""",
    "markdown": "Markdown(image(name))",
    "lines": "display({'text/html': ['<', image(name)[1:]]}, raw=True)",
    "update": "display('harmless', display_id=True).update(HTML(image(name)))",
    "pager": "page.page({'text/plain': '', 'text/html': image(name)})",
    "html-widget": "w.HTML(image(name))",
    "html-widget-update": "late = w.HTMLMath(); display(late); late.value = image(name)",
    "borrowed-view": "odd = w.Text(image(name)); odd.set_trait('_view_name', 'HTMLView'); odd",
    "link": "a, b = w.Text(image(name)), w.HTML(); w.jsdlink((a, 'value'), (b, 'value')); b",
    "description": """w.Checkbox(description=f'<img src="x" title="@@0@@">$" onerror="{mark(name).replace("`", "/")}"$', description_allow_html=True)""",  # noqa: E501
    "output-widget": "out = w.Output(); out.append_display_data(HTML(image(name))); out",
    "captured": "out = w.Output(); display(out)\nwith out: display(Javascript(mark(name)))",
}
# JupyterLab stops some of these by itself, in some versions.
UNCERTAIN = {"description", "lines", "pager", "markdown"}
LINKS = r"""
display(HTML('<a href="java&#115;cript:top.ran.add(1)">in HTML</a>'))
display(Markdown('[in Markdown](javascript:top.ran.add(1))'))
display(Math(r'\href{javascript:top.ran.add(1)}{x}'))
display(HTML('<button data-commandlinker-command="terminal:create-new">a command</button>'))
display(HTML('<style>body, ~ *, #main {display: none} b {.x:has(&) {display: none}}</style><b>styled</b>'))
"""
USEFUL = {
    "table": "import pandas as pd; frame = pd.DataFrame({'n': [3, 14]}); frame",
    "styler": "frame.style.set_properties(color='rgb(1, 2, 3)')",
    "plotly": "import plotly.graph_objects as go; go.Figure(go.Bar(y=[1, 2, 3])).show()",
    "widgets": "w.VBox([w.HTML('<b>bold</b>'), w.Text('<i>as typed</i>')])",
    "jslink": "one, two = w.IntSlider(7), w.IntText(); w.jsdlink((one, 'value'), (two, 'value')); two",
    "picture": """w.Image(value=b'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"/>', format='svg+xml')""",
    "prose": r"Markdown('[a link](https://example.org) and $x_1 < y_1$')",
    "foreign": "class Mine(w.DOMWidget):\n    _model_module = Unicode('anywidget').tag(sync=True)\n"
    "    _view_name = Unicode('AnyView').tag(sync=True)\nMine()",
    "frame": """HTML('''<p></p><script>
let cookie; try { cookie = document.cookie } catch (error) { cookie = error.name }
document.querySelector('p').textContent = [origin, cookie, document.baseURI, document.referrer].join(' ')
</script>''')""",
}
# Timers fire late in a busy page. So an output has taken its last look for its model before that comes.
LATE_TIMERS = r"""
const onTime = setTimeout;
window.setTimeout = (work, ms, ...rest) =>
    onTime(work, /get_model|static\/widgets\.js/.test(new Error().stack) ? ms + 5000 : ms, ...rest);
"""


def run_all(lab, kernel, cells):
    cells = [SETUP, *(f"name = {name!r}\n{code}" for name, code in cells.items())]
    lab.page.add_init_script("window.ran = new Set()")
    lab.open(
        f"{kernel}.ipynb", nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), kernel
    )
    lab.run_all()


@pytest.mark.full
def test_trusted_outputs_run_their_scripts(lab):
    run_all(lab, "trusting", ATTEMPTS)
    certain = sorted(ATTEMPTS.keys() - UNCERTAIN)
    try:
        lab.page.wait_for_function("names => names.every(name => ran.has(name))", arg=certain)
    finally:
        print("ran:", lab.page.evaluate("[...ran].map(String)"))


def test_contained_outputs_run_none_and_stay_useful(lab):
    def output(name):
        return lab.output(f"name = {name!r}")

    def widgets_work():
        expect(output("widgets").locator("b")).to_have_text("bold")
        expect(output("widgets").locator("input")).to_have_value("<i>as typed</i>")
        expect(output("jslink").locator("input")).to_have_value("7")
        expect(output("picture").locator("img")).to_have_js_property("naturalWidth", 9)
        expect(output("foreign")).to_contain_text("A widget of anywidget was dropped")
        expect(output("html-widget").locator("iframe")).to_have_attribute("sandbox", "allow-scripts")

    run_all(lab, "zeish", {**ATTEMPTS, "links": LINKS, **USEFUL})
    widgets_work()
    expect(output("javascript")).to_contain_text("was dropped, as it could run script")
    expect(output("table").locator("td")).to_have_text(["3", "14"])
    expect(output("styler").locator("td").first).to_have_css("color", "rgb(1, 2, 3)")
    expect(output("plotly").locator(".bars .point")).to_have_count(3)
    expect(output("prose").locator("a")).to_have_attribute("href", "https://example.org")
    expect(output("prose").locator("mjx-container")).to_have_count(1)
    expect(output("links").locator("mjx-container")).to_have_count(1)
    expect(output("links").get_by_text("styled")).to_be_visible()
    expect(output("links").locator("[href^='javascript'], [data-commandlinker-command]")).to_have_count(0)
    inside = output("frame").frame_locator("iframe").frame_locator("iframe").locator("p")
    expect(inside).to_contain_text("null SecurityError")
    assert lab.token not in inside.text_content()
    assert lab.page.evaluate("[...ran].map(String)") == []

    # A reloaded page gets all the widgets again, by another route.
    lab.command("docmanager:save")
    lab.page.add_init_script(LATE_TIMERS)
    lab.page.reload()
    lab.until_connected()
    widgets_work()
    assert lab.page.evaluate("[...ran].map(String)") == []
