"""Lets a guest draw on the user's terminal, and give it no other orders, such as for the clipboard or the title."""

import codecs
import re

_LONGEST = 4096
_DRAWS = r"\x1b(?:\[[0-?]{0,256}[ -/]{0,4}[@-hj-su-~]|[()*+#][0-~]|[78=>DEHMc])"
_OTHER = r"\x1b(?:\[[0-?]*[ -/]*[it]|[\]PX^_k][^\x1b\x07\x9c\n]*(?:\x07|\x1b\\|\x9c))"
_UNFINISHED = r"\x1b(?:\[[0-?]*[ -/]*|[()*+#]|[\]PX^_k][^\x1b\x07\x9c\n]*\x1b?)?\Z"
_SEQUENCE = re.compile(rf"({_DRAWS})|{_OTHER}|({_UNFINISHED})|[\x05\x1b\x80-\x9f]")


class Drawing:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def __call__(self, data: bytes) -> bytes:
        def kept(found: re.Match[str]) -> str:
            if found[2] and len(found[2]) < _LONGEST:
                self._held = found[2]
            return found[1] or ""

        text, self._held = self._held + self._decoder.decode(data), ""
        return _SEQUENCE.sub(kept, text).encode()
