"""What a JSON text would take in memory, found without reading it. Reading takes time in the same proportion."""

VALUE = 64
"""What a number, a text, a list or an object takes beyond its characters."""
_PIECE = 1 << 16
_WIDE, _ESCAPED = b"\xf0\xf1\xf2\xf3\xf4", (b"\\ud", b"\\uD")
"""How an emoji or the like begins. One makes Python spend four bytes on each character of its text."""


def values(text: bytes, most: float) -> int:
    """About how many values it has. The count stops soon after `most`."""
    count, in_string, carried = 1, False, b""
    for at in range(0, len(text), _PIECE):
        piece = carried + text[at : at + _PIECE]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        carried = b"\\" * piece.endswith(b"\\")
        parts = piece.split(b'"') if b'"' in piece else [piece]
        outside = b"0".join(parts[in_string::2])
        count += sum(map(outside.count, b",[{"))
        # A text that is no JSON may have nothing but quotes.
        count += max(0, len(parts) // 4 - outside.count(b",") - outside.count(b"{"))
        in_string ^= len(parts) % 2 == 0
        if count > most:
            break
    return count


def weight(text: bytes, most: float) -> int:
    """In bytes. Past `most` it is only known to be more than that."""
    is_wide = not text.isascii() and any(byte in text for byte in _WIDE)
    size = len(text) * (4 if is_wide or (b"\\" in text and any(mark in text for mark in _ESCAPED)) else 1)
    return size if size > most else size + VALUE * values(text, (most - size) / VALUE)
