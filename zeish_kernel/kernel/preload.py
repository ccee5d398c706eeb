"""What a template has imported, and the cells that warm its kernel."""

from __future__ import annotations

from zeish_kernel.runtime import Runtime

_SKLEARN, _ROOMY = "sklearn.ensemble", 1 << 30
_USUAL = ("numpy", "numpy.random", "pandas", "matplotlib.pyplot", _SKLEARN)
"""These are known to import well in the fork server, which has no shell, so a restarted kernel has them too."""

# Each takes a path through ipykernel that imports or compiles something at its first use.
_PATHS = ("print(1)", "display(1)", "raise ValueError", "!true")
# Without pyplot, so that the backend is still the user's to choose.
_PLOT = """
from IPython.core.pylabtools import print_figure
from matplotlib.figure import Figure
figure = Figure()
figure.subplots().plot([0, 1], label="line")
figure.legend()
print_figure(figure)
"""


def modules(runtime: Runtime) -> tuple[str, ...]:
    """All that the `preload` setting stands for."""
    settings, project = runtime.settings, runtime.project
    if isinstance(settings.preload, tuple):
        return settings.preload
    if not settings.preload:
        return ()
    usual = tuple(module for module in _USUAL if module != _SKLEARN or (settings.memory or _ROOMY) >= _ROOMY)
    # A module may read a variable as it is imported, and a template has none of the user's.
    if project and settings.image == project.image and not settings.envs:
        return tuple(dict.fromkeys((*usual, *project.record.imports)))
    return usual


def in_every_kernel(runtime: Runtime) -> tuple[str, ...]:
    wanted = modules(runtime)
    return tuple(module for module in _USUAL if module in wanted)


def warm_up_cells(wanted: tuple[str, ...]) -> list[tuple[str, str]]:
    """What each is for, and its code. None leaves a variable, and one that fails does no harm."""
    cells = [("a first cell", code) for code in _PATHS]
    # The usual ones are imported by now, unless they fail, which only a cell can tell.
    cells += [(f"`import {module}`", _recorded(f"import {module}", module in _USUAL)) for module in wanted]
    if "matplotlib.pyplot" in wanted:
        cells.append(("a first plot", _recorded(_PLOT, True)))
    return cells


def _recorded(code: str, is_usual: bool) -> str:
    recorder = "__import__('importlib').import_module('zeish_guest.preloading.recorder')"
    return f"{recorder}.run({code!r}, is_usual={is_usual})"
