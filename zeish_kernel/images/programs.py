"""Quotes what the programs of a build print."""


def last_words(output: str | bytes, lines: int = 1) -> str:
    """The end of a program's output, safe to print: it may come from an image's code."""
    text = output.decode(errors="replace") if isinstance(output, bytes) else output
    tail = [line.strip() for line in text.splitlines() if line.strip()][-lines:]
    return "".join(c for c in " | ".join(tail) if c.isprintable())[-1200:] or "no output"
