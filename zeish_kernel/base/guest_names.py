"""A guest's file names as valid Unicode, which JSON and every client can carry.

Python reads a byte that isn't UTF-8 as half a surrogate pair. Here it is a private character: U+10FE80 to U+10FEFF.
"""

import re

_SHIFT = 0x10FE00 - 0xDC00
_TO_BYTES = {code + _SHIFT: code for code in range(0xDC80, 0xDD00)}
_NOT_ITSELF = re.compile("[\udc80-\udcff\U0010fe80-\U0010feff]")


def from_guest(text: str) -> str:
    """A name that really holds such a character gets one for each of that character's bytes."""
    return _NOT_ITSELF.sub(
        lambda found: "".join(chr(0x10FE00 + byte) for byte in found[0].encode(errors="surrogateescape")),
        text,
    )


def to_guest(text: str) -> str:
    return text if text.isascii() else text.translate(_TO_BYTES)
