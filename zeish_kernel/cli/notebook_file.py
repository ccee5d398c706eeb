"""Reads the notebook or the script that `zeish run` is given, and writes the executed notebook."""

import json
import tokenize
import warnings
from pathlib import Path
from typing import Any

import nbformat

from zeish_kernel.base.sizes import format_size
from zeish_kernel.base.text import read_text
from zeish_kernel.errors import ZeishError

_LARGEST = 256 << 20
_KINDS = ("code", "markdown", "raw")
# nbformat's readers and converters index whatever they are given.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, AssertionError)


def is_notebook(file: Path) -> bool:
    return file.suffix.lower() == ".ipynb"


def read(file: Path) -> Any:
    try:
        if (size := file.stat().st_size) > _LARGEST:
            raise ZeishError(
                f"{file.name} takes {format_size(size)}, and the limit is {format_size(_LARGEST)}",
                "clear its outputs, or move its data into files",
            )
        if is_notebook(file):
            return _notebook(read_text(file, _LARGEST))
        with tokenize.open(file) as script:
            return nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(script.read())])
    except (ValueError, SyntaxError, RecursionError, nbformat.ValidationError) as error:
        fault = str(error).partition("\n")[0]
        fault = fault if len(fault) <= 160 else f"{fault[:80]} … {fault[-80:]}"
        raise ZeishError(
            f"{file.name} can't be read ({fault})", "give a notebook or a Python script"
        ) from None


def _notebook(text: str) -> Any:
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it isn't JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"it holds {json.dumps(document)[:40]} where a JSON object belongs")
    if "nbformat" not in document:
        raise ValueError("it has no `nbformat`")
    for name, default in (("nbformat", 4), ("nbformat_minor", 0), ("metadata", {})):
        if type(value := document.setdefault(name, default)) is not type(default):
            raise ValueError(f"its `{name}` is {json.dumps(value)[:40]}")
    with warnings.catch_warnings(action="ignore"):  # of the cell ids that it supplies
        if (version := document["nbformat"]) != 4:
            try:
                document = nbformat.convert(nbformat.reader.reads(text), 4)
            except (*_MALFORMED, nbformat.ValidationError) as error:
                raise ValueError(f"nbformat can't convert it from format {version}: {error}") from None
        _check_cells(document)
        return nbformat.validator.normalize(nbformat.v4.to_notebook_json(document))[1]


def _check_cells(document: dict[str, Any]) -> None:
    """Only what a run needs is validated, since editors leave much else that the schema forbids."""
    if not isinstance(cells := document.get("cells"), list):
        raise ValueError("it has no list of `cells`")
    for number, cell in enumerate(cells, 1):
        if not isinstance(cell, dict):
            raise ValueError(f"cell {number} is {json.dumps(cell)[:40]}, not a JSON object")
        if (kind := cell.get("cell_type")) not in _KINDS:
            raise ValueError(
                f"cell {number}: its `cell_type` is {json.dumps(kind)[:40]}, not one of {_KINDS}"
            )
        metadata = cell.setdefault("metadata", {})
        needed = {name: cell[name] for name in ("cell_type", "source") if name in cell}
        needed["metadata"] = {} if isinstance(metadata, dict) else metadata
        if kind == "code":
            needed |= {"outputs": [], "execution_count": None}
            cell.update(outputs=[], execution_count=None)
        try:
            nbformat.validate(needed, f"{kind}_cell", version=4, version_minor=4)
        except nbformat.ValidationError as error:
            field = f"`{error.path[0]}`: " if error.path else ""
            raise ValueError(f"cell {number}: {field}{error.message}") from None


def write(notebook: Any, file: Path) -> None:
    """Half a surrogate pair, which UTF-8 can't hold, goes as JSON's escape for it."""
    file.write_text(nbformat.writes(notebook) + "\n", "utf-8", "backslashreplace")
