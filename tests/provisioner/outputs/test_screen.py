"""The screen as a function. tests/browser shows the same in a real page."""

import copy
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zeish_kernel.kernel.message import Message
from zeish_provisioner.outputs import Screen, css, html

ACTIVE = '<img src="x" onerror="go()">'
CONTROLS = "@jupyter-widgets/controls"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags = []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))


def assert_inert(source):
    for tag, attributes in Page(source).tags:
        assert tag not in ("script", "object", "embed", "svg", "math", "form", "base", "meta", "link")
        assert not any(name.startswith(("on", "data-")) or name == "name" for name in attributes)
        assert "javascript:" not in "".join(
            f"{attributes.get('href')}{attributes.get('src')}".lower().split()
        )
        assert tag != "iframe" or attributes["sandbox"] == "allow-scripts"


def through(kind, content, screen=None, buffers=()):
    message = Message.new(kind, content)
    message.buffers = list(buffers)
    before = copy.deepcopy(message)
    screened = (screen or Screen("contained"))(message)
    assert message == before
    return screened[0] if screened else None


def shown(bundle):
    return through("display_data", {"data": bundle, "metadata": {}}).content["data"]


def open_widget(screen, comm, kind, **state):
    identity = {"_model_module": CONTROLS, "_model_name": f"{kind}Model"}
    identity |= {"_view_module": CONTROLS, "_view_name": f"{kind}View"}
    content = {"comm_id": comm, "target_name": "jupyter.widget", "data": {"state": {**identity, **state}}}
    return through("comm_open", content, screen).content["data"]["state"]


def update(screen, comm, **state):
    content = {"comm_id": comm, "data": {"method": "update", "state": state}}
    return through("comm_msg", content, screen).content["data"]["state"]


def test_trusted_changes_nothing():
    content = {"data": {"application/javascript": "go()", "text/html": ACTIVE}}
    assert through("display_data", content, Screen("trusted")).content == content


def test_ordinary_outputs_pass_as_they_are():
    bundle = {
        "text/plain": ACTIVE,
        "text/html": '<table class="dataframe"><tbody><tr><td colspan="2">1 &lt; 2</td></tr></tbody></table>',
        "text/markdown": "# Title\n$a < b$ and **bold**",
        "image/svg+xml": '<svg xmlns="http://www.w3.org/2000/svg"><circle r="1"/></svg>',
        "image/png": "AAAA",
        "application/json": {"a": [1]},
    }
    assert shown(bundle) == bundle


@pytest.mark.parametrize("mime", ["application/javascript", "text/javascript", "application/x-unheard-of"])
def test_other_types_are_dropped_with_a_note(mime):
    bundle = shown({mime: "go()", "text/plain": "<Thing>"})
    assert list(bundle) == ["text/plain"]
    assert bundle["text/plain"].startswith(f"<Thing>\nAn output of type {mime} was dropped")


def test_html_with_script_arrives_whole_in_a_frame():
    source = '<div style="height:250px">"é"</div><script>go(1 < 2)</script>'
    (_, box), (_, outer) = Page(html.contain(source)).tags
    _, inner = Page(outer["srcdoc"]).tags[-1]
    assert outer["sandbox"] == inner["sandbox"] == "allow-scripts"
    assert inner["srcdoc"].endswith(source)
    assert "height:280px" in box["style"]


PIECES = [
    *(
        "<",
        ">",
        '"',
        "'",
        " ",
        "/",
        "=",
        "<!--",
        "-->",
        "<a href=",
        "<img ",
        "<style>",
        "</style>",
        "<svg>",
        "<b ",
    ),
    *(
        "<noscript>",
        "</noscript>",
        "<title>",
        "<script>",
        "onerror=go()",
        "java\tscript:go()",
        "&#106;avascript:",
    ),
    *("b{content:", "}", "\\", "name=x", "data-x=1", "[a](", ")", "$", "`", "\n", "\ud800", ACTIVE),
]


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_no_mixture_of_markup_stays_active(source):
    for mime in ("text/html", "text/markdown"):
        bundle = shown({mime: source})
        assert_inert(bundle.get("text/html", ""))
        assert not Page(bundle.get("text/markdown", "")).tags


def test_markdown_and_svg_that_could_run_become_html():
    rendered = shown({"text/markdown": "[a](https://example.org) $x_1 * y_1 * z$ [b](javascript:go())"})
    assert list(rendered) == ["text/html"]
    assert '<a href="https://example.org">a</a> $x_1 * y_1 * z$' in rendered["text/html"]
    assert_inert(rendered["text/html"])
    assert shown({"image/svg+xml": '<svg onload="go()"/>'})["text/html"].startswith(
        '<img src="data:image/svg+xml'
    )


def test_style_sheets_reach_only_outputs():
    sheet = (
        "@import 'x'; @font-face{src:url(x)} a, b{color:red} @media print{i{top:0}} u{:root:has(&){top:0}}"
    )
    scope = f":where(.{css.SCOPE})"
    assert css.scoped(sheet) == f"{scope} a,{scope} b{{color:red}}@media  print{{{scope} i{{top:0}}}}"
    assert "<" not in css.scoped(r"a{content:'\3c /style>'}")
    assert css.scoped("a{b:" + "(" * 5000) == ""


def test_plotly_keeps_its_figure_and_loses_addresses_in_its_config():
    mime, data = "application/vnd.plotly.v1+json", [{"y": [1]}]
    config = {
        "responsive": True,
        "plotlyServerURL": "javascript:go()",
        "modeBarButtonsToAdd": ["drawline", {}],
    }
    kept = {"responsive": True, "modeBarButtonsToAdd": ["drawline"]}
    assert shown({mime: {"data": data, "config": config}}) == {mime: {"data": data, "config": kept}}


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [
        ("execute_result", lambda holder: holder),
        ("update_display_data", lambda holder: holder),
        ("inspect_reply", lambda holder: holder),
        ("execute_reply", lambda holder: {"payload": [{"source": "page", **holder}]}),
        ("execute_reply", lambda holder: {"user_expressions": {"x": holder}}),
        ("debug_reply", lambda holder: {"body": holder}),
        ("display_data", lambda holder: {"__proto__": holder}),
        (
            "comm_msg",
            lambda holder: {"comm_id": "c", "data": {"method": "update", "state": {"outputs": [holder]}}},
        ),
    ],
)
def test_every_place_for_a_bundle_is_screened(kind, wrap):
    holder = {
        "data": {"text/javascript": "go()"},
        "metadata": {"isolated": True, "text/html": {"isolated": True}},
    }
    screened = str(through(kind, wrap(holder)).content)
    assert "go()" not in screened
    assert "isolated" not in screened


def test_help_links_lead_only_to_the_web():
    links = [{"text": "a", "url": "https://example.org"}, {"text": "b", "url": "javascript:go()"}]
    assert through("kernel_info_reply", {"help_links": links}).content["help_links"] == links[:1]


def test_a_widget_keeps_the_view_that_it_opened_with():
    screen = Screen("contained")
    assert open_widget(screen, "text", "Text", value=ACTIVE)["value"] == ACTIVE
    assert update(screen, "text", _view_name="HTMLView")["_view_name"] == "TextView"
    through("comm_close", {"comm_id": "text"}, screen)
    assert open_widget(screen, "text", "HTML", value=ACTIVE)["_view_name"] == "TextView"
    assert_inert(open_widget(screen, "odd", "Text", _view_name="HTMLView", value=ACTIVE)["value"])
    assert update(screen, "odd", value=[ACTIVE])["value"] == ""
    assert_inert(update(screen, "never-opened", value=ACTIVE)["value"])


def test_a_widget_of_an_earlier_kernel_cant_be_passed_off_as_another_kind():
    screen, claim = (
        Screen("contained"),
        {"_model_module": "@jupyter-widgets/controls", "_model_name": "TextModel"},
    )
    assert_inert(update(screen, "old", **claim, value="<img src=x onerror=alert(1)>")["value"])
    assert update(screen, "old", value=[1, 2])["value"] == [1, 2]
    assert open_widget(screen, "link", "Link", target=["IPY_MODEL_old", "value"])["target"] == [None, "value"]


def test_links_into_html_are_cut():
    screen = Screen("contained")
    for kind in ("Text", "HTML"):
        open_widget(screen, kind, kind)
    text = ["IPY_MODEL_Text", "value"]
    assert open_widget(screen, "link", "Link", source=text, target=text)["target"] == text
    for target in (
        ["IPY_MODEL_HTML", "value"],
        ["IPY_MODEL_Text", "_view_name"],
        ["IPY_MODEL_later", "value"],
    ):
        assert update(screen, "link", target=target)["target"][0] is None


def test_a_widget_with_its_own_module_becomes_a_note():
    screen = Screen("contained")
    for state in (
        open_widget(screen, "any", "Any", _model_module="anywidget", _esm="go()"),
        update(screen, "any", _esm="go()"),
    ):
        assert state["_model_name"] == "LabelModel"
        assert "anywidget was dropped" in state["value"]
        assert "_esm" not in state


def test_other_comms_pass_but_name_no_script_and_no_prototype():
    content = {
        "comm_id": "c",
        "target_name": "mine",
        "target_module": "https://example.org/x",
        "data": {"a": ACTIVE},
    }
    opened = through("comm_open", content, buffers=[b"raw"])
    assert (opened.content, opened.buffers) == ({**content, "target_module": None}, [b"raw"])
    data = {"method": "update", "state": {}, "buffer_paths": [["__proto__", "x"]]}
    assert through("comm_msg", {"comm_id": "c", "data": data}, buffers=[b""]) is None


KEYS = [
    "data",
    "metadata",
    "state",
    "states",
    "payload",
    "body",
    "value",
    "outputs",
    "buffer_paths",
    "source",
]
KEYS += [
    "text/html",
    "text/markdown",
    "application/vnd.plotly.v1+json",
    "config",
    "format",
    "_model_name",
    "c",
]
ANYTHING = st.recursive(
    st.none() | st.integers() | st.sampled_from(["c", "state", ACTIVE]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.dictionaries(st.sampled_from(KEYS), ANYTHING, max_size=4))
def test_no_shape_of_message_raises(fields):
    through("display_data", fields)
    through("display_data", {"data": fields})
    for method in ("update", "update_states"):
        through("comm_msg", {"comm_id": "c", "data": {**fields, "method": method}}, buffers=[b""])


def test_a_steps_kept_output_is_screened_as_a_fresh_one_is():
    content = {"data": {"text/html": "<script>run()</script>", "application/javascript": "run()"}}
    reply = Message.new(
        "zeish_reply", {"value": {"outputs": [{"kind": "display_data", "content": content}, 7]}}
    )
    (screened,), (fresh,) = (
        Screen("contained")(one) for one in (reply, Message.new("display_data", content))
    )
    assert [one["content"] for one in screened.content["value"]["outputs"]] == [fresh.content] != [content]
