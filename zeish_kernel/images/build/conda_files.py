"""What a project asks of conda, and its `environment.yml`. That may be a stranger's, and nothing in it is run here."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml

from zeish_kernel.base.text import read_text
from zeish_kernel.images.projects import LARGEST

T = TypeVar("T")


@dataclass(frozen=True)
class CondaEnvironment:
    channels: tuple[str, ...] = ()
    """The user's follow them, unless one is `nodefaults`."""
    specs: tuple[str, ...] = ()
    locked: tuple[str, ...] = ()
    """The URLs of packages, each with its checksum. With these, neither conda nor pip resolves anything."""
    pip: tuple[str, ...] = ()
    """Lines of a requirements file."""
    pip_indexes: tuple[tuple[str, str], ...] = ()
    """Those among the lines that must come from a certain index, each after its URL."""
    activation: tuple[str, ...] = ()
    """Lines of bash that set its variables."""


def read_yaml(path: Path) -> dict[str, Any]:
    """Every value is text, so `3.10` stays what was typed. This and the next two raise ValueError with a clause."""
    try:
        return checked(dict, yaml.load(read_text(path, LARGEST), yaml.BaseLoader), "the file")
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(" ".join(str(error).split())[:300]) from None


def checked(kind: type[T], value: object, name: str) -> T:
    """What is missing is empty."""
    if not value:
        return kind()
    if isinstance(value, kind) and not (kind is str and re.search("[\0\n]", str(value))):
        return value
    raise ValueError(
        f"{name} must be {'a table' if kind is dict else 'a list' if kind is list else 'one line of text'}"
    )


def lines(values: object, name: str) -> tuple[str, ...]:
    texts = (checked(str, value, f"each of `{name}`") for value in checked(list, values, f"`{name}`"))
    return tuple(filter(None, texts))


def read(path: Path) -> CondaEnvironment:
    document, specs, pip = read_yaml(path), [], list[str]()
    for entry in checked(list, document.get("dependencies"), "`dependencies`"):
        if isinstance(entry, dict):
            pip += lines(entry.get("pip"), "pip")
            specs += [entry[key] for key in ("sel(linux)", "sel(unix)") if key in entry]
        else:
            specs.append(entry)
    variables = checked(dict, document.get("variables"), "`variables`").items()
    exports = [
        shlex.join(["export", f"{name}={checked(str, text, f'`{name}`')}"]) for name, text in variables
    ]
    return CondaEnvironment(
        lines(document.get("channels"), "channels"),
        lines(specs, "dependencies"),
        pip=tuple(pip),
        activation=lines(exports, "variables"),
    )
