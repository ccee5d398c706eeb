"""What may enter the guest, what may come out, and what may be written in place."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Collection
from pathlib import Path

from zeish_kernel.base.text import read_text
from zeish_kernel.errors import RequestRefused
from zeish_kernel.settings.sources import FILE as SETTINGS
from zeish_kernel.workspace.layout import OUT

IGNORE_FILE = ".zeishignore"
Ignores = Callable[[str], bool]
"""Takes a path from the root, with a slash after a folder's."""

_DEEPEST = 40
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# No pickles, no HTML or SVG, no macros: opening those runs what they hold.
_DATA = re.compile(
    r".+\.(csv|tsv|txt|dat|log|json|jsonl|ndjson|geojson|parquet|pq|feather|arrow|avro|orc|npy|npz|h5|hdf5|nc"
    r"|mat|fits|safetensors|sqlite|sqlite3|db|duckdb|xlsx|ods|png|jpe?g|gif|webp|bmp|tiff?|pdf|wav|flac|mp3"
    r"|ogg|mp4|webm)(\.(gz|bz2|xz|zst))?"
)
_NEW_DATA = re.compile(
    r".+\.(svg|onnx|gguf|ubj|cbm|tflite|tfrecord)|(.*/)?events\.out\.tfevents\.[^/]*\.\d+(\.v2)?"
)
# What Windows refuses, or reads as another path: a stream, a device or a short name such as GIT~1.
_NOT_ON_WINDOWS = re.compile(
    r'.*[<>:"|?*\\].*|.*[. ]|.*~\d.*|(con(in\$|out\$)?|prn|aux|nul|com.|lpt.) *(\..*)?', re.I
)
# macOS's HFS+ skips these in a name.
_INVISIBLE = re.compile("[\u200c-\u200f\u206a-\u206f\ufeff]")
# Text and JSON that an installer, a build tool or an editor obeys. pytest runs the doctests in any test*.txt.
_OBEYED = re.compile(
    r"(.*(requirements|constraints|cmake|compile_flags|entry_points).*|(.*/)?(apt|runtime|conanfile|packages|test[^/]*))\.txt"
    r"|(.*(config|settings|manifest|lock|mcp|devcontainer|compile_commands|cmake)[^/]*|(.*/)?(package|composer"
    r"|deno|bower|kernel|tasks|launch|project|turbo|nx|vercel|renovate|biome|angular|vcpkg|app|cdk|global"
    r"|npm-shrinkwrap|devbox|opencode|cookiecutter|wrangler|[^/]*\.conf"
    r"|firebase|nodemon|lerna|[^/]*\.tf|[^/]*\.tfvars))\.json"
    r"|.*(\.(dist|egg)-info|\.toml|\.cfg|conda-meta)/.*"
)


def shown(name: str) -> str:
    """A name that is safe to print."""
    return _UNPRINTABLE.sub("?", name)[:200]


def is_concealed(name: str) -> bool:
    return name.startswith(".") or name in ("__pycache__", "node_modules")


def is_alias(name: str) -> bool:
    """Whether this computer could take the name for another, such as a hidden one."""
    if sys.platform == "win32":
        return bool(_NOT_ON_WINDOWS.fullmatch(name))
    return sys.platform == "darwin" and bool(_INVISIBLE.search(name))


def is_environment(names: Collection[str]) -> bool:
    """Of a folder with these entries."""
    return "pyvenv.cfg" in names or "conda-meta" in names


def read_ignores(root: Path) -> Ignores:
    """A file that can't be understood stops everything, as it may be what keeps a secret out."""
    path = root / IGNORE_FILE
    if not os.path.lexists(path):
        return lambda path: False
    import pathspec

    try:
        if not path.is_file():
            raise ValueError("it is no plain file")
        if "\0" in (text := read_text(path)):
            raise ValueError("it isn't UTF-8")
        spec = pathspec.GitIgnoreSpec.from_lines(_composed(line).strip() for line in text.splitlines())
    except (OSError, ValueError) as error:
        raise RequestRefused(
            f"Can't read {path} ({error}), so no file enters", "save it as UTF-8, a gitignore pattern a line"
        ) from None
    return lambda path: spec.match_file(_composed(path))


def _composed(text: str) -> str:
    """macOS spells an accent as two characters, and editors as one."""
    import unicodedata

    return unicodedata.normalize("NFC", text)


def objection(name: str) -> str | None:
    """Why the guest may not write a file of this name, which is to be relative."""
    parts = name.split("/")
    if _UNPRINTABLE.search(name) or len(parts) > _DEEPEST or {"", ".", ".."} & set(parts):
        return "a name that can't be used"
    if any(map(is_alias, parts)):
        return "a name that this computer can't use"
    if any(map(is_concealed, parts)):
        return "hidden"
    if parts[-1].casefold().rstrip(". ") == SETTINGS:
        return "only you may write zeish's settings"
    return None


def is_data(path: str) -> bool:
    """Whether this may be written in place. What isn't known to be inert is taken for code."""
    return _is_inert(_DATA, path)


def is_new_data(path: str) -> bool:
    """What `add` puts in place besides: formats of models that hold no code, and an SVG that proves inert."""
    return _is_inert(_NEW_DATA, path)


def _is_inert(kinds: re.Pattern[str], path: str) -> bool:
    path = path.casefold()
    return bool(kinds.fullmatch(path)) and not _OBEYED.fullmatch(path) and OUT not in path.split("/")
