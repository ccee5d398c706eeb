"""What a sandbox was made with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass
class Origin:
    """Its clones share it. A paused one's settings are worked out again from it."""

    scope: str
    folder: str
    settings: dict[str, Any]
    timeout: float
