"""How slow work tells the user where it is."""

from collections.abc import Callable

Progress = Callable[[str], None]
"""Takes one short line on the step under way. It may be called from any thread."""


def quiet(step: str) -> None:
    """A `Progress` that shows nothing."""
