"""Text from outside: the files that a user saves, and the strings that a guest sends."""

from pathlib import Path


def read_text(path: Path) -> str:
    """UTF-8, or what a byte-order mark says, since PowerShell's `>` writes UTF-16. Raises `UnicodeError` too."""
    import webencodings

    return str(webencodings.decode(path.read_bytes(), "utf-8", "strict")[0])


def host_setting(path: Path) -> str:
    """Another program's configuration, which may be absent, unreadable or in any encoding."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def encodable(text: str) -> str:
    """With `?` for each half of a surrogate pair, which JSON can carry and UTF-8 can't."""
    return text if text.isascii() else text.encode(errors="replace").decode()
