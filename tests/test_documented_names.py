"""The names that the user docs show exist."""

import asyncio
import builtins
import contextlib
import functools
import json
import re
import tomllib
from pathlib import Path
from unittest import mock

import pytest

import zeish_kernel
from zeish_kernel.api import operations
from zeish_kernel.base.version import VERSION
from zeish_kernel.cli import main
from zeish_kernel.mcp_server.tools import build
from zeish_kernel.settings import Settings

ROOT = Path(__file__).parent.parent


def page(name, start="", end="\0"):
    text = (ROOT / "docs" / f"{name}.md").read_text()
    return text[text.index(start) :].partition(end)[0]


def shown(pattern, text):
    found = set(re.findall(pattern, text, re.M))
    assert found, pattern
    return found


def in_column(number, text):
    """The plain names in one column of a text's tables."""
    cells = (line.split("|")[number] for line in text.splitlines() if line.startswith("|"))
    return shown(r"`/?([a-z_]+)`", " ".join(cells))


def test_the_sdks_classes():
    classes = shown(r"`([A-Z][a-z]+[A-Za-z]*)[`(.]", page("sdk")) - {*dir(builtins), "KernelExited", "Bearer"}
    assert [name for name in classes if not hasattr(zeish_kernel, name)] == []


@pytest.mark.parametrize("blocking", [False, True])
def test_the_sdks_methods(blocking):
    box = zeish_kernel.AsyncSandbox(mock.MagicMock())
    box = zeish_kernel.Sandbox(box) if blocking else box
    text = (
        page("sdk", end="## Differences from E2B")
        + page("secrets")
        + page("agents")
        + page("sdk-reference", end="## Volume")
    )
    for call in shown(r"(?:\bbox\.|\bSandbox\.|^\| `(?!box\.))([a-z_.]+)\(", text):
        assert callable(functools.reduce(getattr, call.split("."), box))


def test_a_result_has_its_chart_and_the_wire_only_its_data():
    adapter = operations.adapter(zeish_kernel.Result)
    sent = adapter.dump_json(zeish_kernel.Result(chart_data={"type": "bar", "elements": [{"value": 2}]}))
    chart = adapter.validate_json(sent).chart
    assert (chart.type, chart.elements[0].value, zeish_kernel.Result().chart) == ("bar", 2, None)
    assert "chart" not in json.loads(sent) and json.loads(sent)["chart_data"] == chart


def test_the_commands_and_their_flags(capsys):
    text = "\n".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    for command, rest in shown(r"(?:^|`)zeish ((?:image |keys )?[a-z]+)([^`#\n]*)", text):
        with contextlib.suppress(SystemExit):
            main([*command.split(), "--help"])
        usage = capsys.readouterr().out
        assert usage and set(re.findall(r"--[a-z-]+", rest)) <= set(re.findall(r"--[a-z-]+", usage)), command


def test_the_settings():
    assert in_column(1, page("settings", "| Name |", "\n\n")) <= set(Settings.class_trait_names())


def test_the_magics():
    listed = shown(r"`%%?([a-z]+)", page("magics", "| Magic |", "\n\n"))
    source = "".join(path.read_text() for path in ROOT.glob("guest/zeish_guest/shell/*magics.py"))
    assert listed <= shown(r"_magic\b.*\n\s+def (\w+)", source)


def test_the_routes():
    served = {part for kind in operations.ALL for part in kind.route.split("/")}
    assert in_column(2, page("server", "| a key |", "\n\n")) <= served


def test_the_mcp_tools():
    served = {tool.name for tool in asyncio.run(build(mock.MagicMock()).list_tools())}
    assert in_column(1, page("mcp")) <= served


def test_the_version_is_the_same_everywhere():
    extension = ROOT / "labextension/zeish-kernel"
    found = {json.loads(path.read_text())["version"] for path in extension.rglob("package.json*")}
    assert found == {tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]} == {VERSION}
