"""How slow work tells the user where it is."""

import time
from collections.abc import Callable

Progress = Callable[[str], None]
"""Takes one short line on the step under way. It may be called from any thread."""


def quiet(step: str) -> None:
    """A `Progress` that shows nothing."""


def paced(show: Progress, seconds: float = 5) -> Progress:
    """For a log, where every line stays: each new step, but its `step: detail` only now and then."""
    last_step, last_time = "", 0.0

    def progress(line: str) -> None:
        nonlocal last_step, last_time
        step, now = line.partition(": ")[0], time.monotonic()
        if step != last_step or now - last_time > seconds:
            last_step, last_time = step, now
            show(line[:160])

    return progress
