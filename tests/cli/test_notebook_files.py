"""What `zeish run` makes of the file that it is given."""

import json

import nbformat
import pytest

from zeish_kernel import cli
from zeish_kernel.cli import notebook_file

CELL = {
    "cell_type": "code",
    "source": ["x = 'é'\n", "x"],
    "metadata": {},
    "outputs": [],
    "execution_count": None,
}
OLD_CELL = {"cell_type": "code", "input": CELL["source"], "language": "python", "outputs": [], "metadata": {}}


def notebook(*cells, **fields):
    return {"nbformat": 4, "nbformat_minor": 5, "metadata": {}, "cells": list(cells), **fields}


@pytest.mark.parametrize(
    ("document", "fault"),
    [
        (None, "holds null"),
        ([CELL], "where a JSON object belongs"),
        ({}, "no `nbformat`"),
        (notebook(cells=None), "no list of `cells`"),
        (notebook(CELL, 7), "cell 2 is 7"),
        (notebook({"cell_type": "code"}), "cell 1: 'source' is a required property"),
        (notebook({**CELL, "source": 7}), "cell 1: `source`: 7"),
        (notebook({**CELL, "source": ["a", None]}), "cell 1: `source`"),
        (notebook({**CELL, "metadata": []}), "cell 1: `metadata`"),
        (notebook({**CELL, "cell_type": "Code"}), '`cell_type` is "Code"'),
        (notebook(CELL, metadata=None), "`metadata`"),
        (notebook(CELL, nbformat=9), "version 9"),
        (notebook(CELL, nbformat="4"), '`nbformat` is "4"'),
        (notebook(CELL, nbformat_minor=None), "`nbformat_minor` is null"),
        ({"nbformat": 3, "metadata": {}, "worksheets": [{"cells": [7]}]}, "format 3"),
    ],
)
def test_a_malformed_notebook_is_named_with_its_fault(tmp_path, capsys, document, fault):
    (tmp_path / "bad.ipynb").write_text(json.dumps(document))
    assert cli.main(["run", str(tmp_path / "bad.ipynb")]) == 1
    said = capsys.readouterr().err
    assert said.startswith("zeish: bad.ipynb can't be read") and fault in said and said.count("\n") == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    "document",
    [
        notebook(CELL),
        notebook({**CELL, "id": "twice"}, {**CELL, "id": "twice"}),
        notebook({**CELL, "id": "early"}, nbformat_minor=2),
        notebook({"cell_type": "code", "source": "x = 'é'\nx"}),
        notebook(
            {**CELL, "outputs": [{"output_type": "stream"}], "metadata": {"collapsed": "auto"}, "extra": 1}
        ),
        {"nbformat": 3, "nbformat_minor": 0, "metadata": {"name": ""}, "worksheets": [{"cells": [OLD_CELL]}]},
    ],
)
def test_a_notebook_as_people_save_it_is_read(tmp_path, document, encoding):
    (tmp_path / "a.ipynb").write_text(
        json.dumps(document, ensure_ascii=False, indent=1), encoding, newline="\r\n"
    )
    assert {cell.source for cell in notebook_file.read(tmp_path / "a.ipynb").cells} == {"x = 'é'\nx"}


def test_a_suffix_in_capitals_is_no_script(tmp_path):
    (tmp_path / "A.IPYNB").write_text(json.dumps(notebook(CELL, CELL)))
    assert len(notebook_file.read(tmp_path / "A.IPYNB").cells) == 2


def test_half_a_surrogate_pair_is_saved_as_it_came(tmp_path):
    (tmp_path / "a.ipynb").write_text(json.dumps(notebook({**CELL, "source": "# \ud83d"})))
    notebook_file.write(notebook_file.read(tmp_path / "a.ipynb"), tmp_path / "b.ipynb")
    assert nbformat.read(tmp_path / "b.ipynb", 4).cells[0].source == "# \ud83d"
