"""What a JSON text would take in memory, found without reading it. Reading takes time in the same proportion."""

VALUE = 64
"""What a number, a text, a list or an object takes beyond its characters."""
_PIECE = 1 << 16
_WIDE = (b"\xf0", b"\xf1", b"\xf2", b"\xf3", b"\xf4", b"\\ud", b"\\uD")
"""One such character, as an emoji is, makes Python spend four bytes on each of its text's."""


def values(text: bytes, most: float) -> int:
    """About how many values it has. The count stops soon after `most`."""
    count, in_string, carried = 1, False, b""
    for at in range(0, len(text), _PIECE):
        piece = (carried + text[at : at + _PIECE]).replace(b"\\\\", b"")
        carried = b"\\" * piece.endswith(b"\\")
        parts = piece.replace(b'\\"', b"").split(b'"')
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
    size = len(text) * (4 if any(mark in text for mark in _WIDE) else 1)
    return size if size > most else size + VALUE * values(text, (most - size) / VALUE)
