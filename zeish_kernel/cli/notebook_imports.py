"""The installed modules that a project's notebooks import, which its template may import for them. Nothing is run."""

from __future__ import annotations

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from zeish_kernel.base.text import read_text
from zeish_kernel.settings.traits import MAX_PRELOADED

_NAME = r"[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*"
_IMPORT = re.compile(
    rf"from +({_NAME}) +import\b|import +({_NAME}(?: +as +\w+)?(?: *, *{_NAME}(?: +as +\w+)?)*)", re.ASCII
)
# What a module does as it is imported may depend on these having run first.
_SET_UP = re.compile(
    r"environ|putenv|dotenv|^\s*%(set_)?env\b|\b(pip|uv|conda)\b.*\b(install|add)\b|sys\.path"
)


def find(files: Mapping[str, Path]) -> list[str]:
    """`files` are the project's, by their paths in it. The modules that most notebooks import come first."""
    own = {Path(part).stem for path in files if path.endswith((".py", ".so")) for part in path.split("/")}
    early: Counter[str] = Counter()
    late: set[str] = set()
    for path in sorted(path for path in files if path.endswith(".ipynb")):
        is_late = False
        for line in _code_lines(files[path]):
            is_late |= bool(_SET_UP.search(line))
            if found := _IMPORT.match(line):
                modules = [words.split()[0] for words in (found[1] or found[2]).split(",")]
                late.update(module.partition(".")[0] for module in modules if is_late)
                early.update(modules)
    left_out = own | late | sys.stdlib_module_names
    return [name for name, _ in early.most_common() if name.partition(".")[0] not in left_out][:MAX_PRELOADED]


def _code_lines(notebook: Path) -> Iterator[str]:
    """A notebook that can't be read has none: its user will find that out in Jupyter."""
    try:
        cells = json.loads(read_text(notebook))["cells"]
        sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return
    for source in sources:
        yield from source.splitlines()
