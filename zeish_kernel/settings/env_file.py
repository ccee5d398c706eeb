"""Reads the `env_file` setting's dotenv file."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from pathlib import Path

from zeish_kernel.base.text import printable, read_text
from zeish_kernel.errors import SettingsError
from zeish_kernel.settings import roots
from zeish_kernel.settings.traits import VARIABLE, Settings

_LARGEST = 64 << 10


def read(folder: Path, settings: Settings, warn: Callable[[str], None]) -> list[str]:
    """Its entries, as NAME=value. None takes a value from the host, so a bare NAME sets nothing."""
    from dotenv.parser import parse_stream

    root = roots.workspace_root(folder, settings.workspace_root)
    path = Path(os.path.normpath(root / settings.env_file))
    if roots.is_broad(root):
        warn(
            f"`env_file` isn't read, as {root} is a home or system folder: give the notebook a folder of its own."
        )
        return []
    if not path.is_relative_to(root):
        raise SettingsError(f"`env_file` is {path}, outside the workspace's root", f"name a file in {root}")
    if not os.path.lexists(path):
        warn(f"`env_file` names {path}, which doesn't exist, so it sets no variable.")
        return []
    # A stranger's project could link it to any file of the user's.
    if os.path.realpath(path) != str(path) or not path.is_file() or path.stat().st_size > _LARGEST:
        raise SettingsError(
            f"`env_file` is {path}, which is no plain file of at most {_LARGEST >> 10} KiB",
            "put the variables in one, and not behind a link",
        )
    try:
        text = read_text(path)
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"Can't read {path} ({error})", "save it as UTF-8") from None
    values: dict[str, str] = {}
    for line in parse_stream(io.StringIO(text)):
        blank = line.original.string[: -len(line.original.string.lstrip())].count("\n")
        where = f"Line {line.original.line + blank} of {path}"
        if line.error or (line.key and not VARIABLE.fullmatch(f"{line.key}={line.value}")):
            raise SettingsError(f"{where} can't be read", "write NAME=value")
        if line.key and line.value is not None:
            values[line.key] = _expanded(line.value, values, where)
    return [f"{name}={value}" for name, value in values.items()]


def _expanded(value: str, earlier: dict[str, str], where: str) -> str:
    """With `${NAME}` and `${NAME:-default}` filled in, as python-dotenv does it."""
    from dotenv.variables import Variable, parse_variables

    text, room = "", _LARGEST - sum(map(len, earlier.values()))
    for part in parse_variables(value):
        if isinstance(part, Variable) and part.name not in earlier and part.default is None:
            raise SettingsError(
                f"{where} uses ${{{printable(part.name)}}}, which no line above it sets",
                "set it there, as the host's variables aren't read, or give the whole value in `envs`",
            )
        if len(text := text + part.resolve(earlier)) > room:
            raise SettingsError(
                f"{where} takes the values past {_LARGEST >> 10} KiB", "put the data in a file"
            )
    return text
