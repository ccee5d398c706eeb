"""What `zeish doctor` reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """One row of the report. `cure` is a sentence."""

    name: str
    ok: bool
    detail: str
    cure: str = ""


def as_sentence(clause: str) -> str:
    """A cure that stands alone."""
    return clause and f"{clause[0].upper()}{clause[1:]}{'' if clause.endswith('?') else '.'}"
