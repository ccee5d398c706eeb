"""Deadlines that a slow host can stretch."""

import os


def patience(seconds: float) -> float:
    """`seconds`, scaled by `ZEISH_PATIENCE`."""
    try:
        return seconds * max(1.0, float(os.environ.get("ZEISH_PATIENCE", "1")))
    except ValueError:
        return seconds
