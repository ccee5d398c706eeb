"""What may enter the guest, and which names may come out."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from zeish_guest.workspace.tree import CACHES
from zeish_kernel.base.text import read_text
from zeish_kernel.errors import RequestRefused
from zeish_kernel.settings.sources import FILE as SETTINGS
from zeish_kernel.workspace.layout import OURS, OUT

IGNORE_FILE = ".zeishignore"
Ignores = Callable[[str], bool]
"""Takes a path from the root, with a slash after a folder's."""

_DEEPEST = 40
_SPECIAL = frozenset(("", ".", ".."))
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PRIVATE = re.compile(
    r"(^|/)(\.(?!(zarray|zattrs|zgroup|zmetadata|gitkeep|keep|[^/]*\.crc)$)"
    r"|(([^/]*[-_.])?(credentials?|secrets?)(\.(txt|csv)|([^/a-z][^/]*)?\.(json|ya?ml|toml|ini|cfg))?|kaggle\.json|token\.(json|pickle)"
    r"|(client[-_]secret|service[-_]?account|[^/]*firebase-adminsdk)[^/]*\.json|[^/]*accesskeys\.csv|kubeconfig|_netrc"
    r"|id_(rsa|dsa|ecdsa|ed25519)[^/.]*|[^/]*\.(pem|key|p8|p12|pfx|ppk|jks|keystore|kdbx|env|tfstate))(/|$))",
    re.I,
)
# What editors, file managers and browsers add to the name of a copy.
_OF_A_COPY = re.compile(
    r"(?<![^/])(#|copy of )|"
    r"(?<=[^/])(( -)?[- ]copy ?\d*| ?\((\d+|copy)\)|[-_.](bak|backup|old|orig|save|te?mp))(?![a-z])",
    re.I,
)
_NEVER = frozenset((".git", OUT, "node_modules", *CACHES))
# What Windows refuses, or reads as another path: a stream, a device or a short name such as GIT~1.
_NOT_ON_WINDOWS = re.compile(
    r'.*[<>:"|?*\\].*|.*[. ]|.*~\d.*|(con(in\$|out\$)?|prn|aux|nul|com.|lpt.) *(\..*)?', re.I
)
# macOS's HFS+ skips these in a name.
_INVISIBLE = re.compile("[\u200c-\u200f\u206a-\u206f\ufeff]")


def printable(line: str) -> str:
    return _UNPRINTABLE.sub(lambda found: "\t" if found[0] == "\t" else "?", line)


def shown(name: str) -> str:
    """A name that is safe to print."""
    return _UNPRINTABLE.sub("?", name[:200])


def is_private(path: str) -> bool:
    """Whether it is hidden, or by its name a credential or a copy of one. The hidden files of data formats aren't."""
    original = _OF_A_COPY.sub("", path.rstrip("0123456789-_.~#"))
    return bool(_PRIVATE.search(path) or (original != path and _PRIVATE.search(original)))


def is_never_copied(name: str) -> bool:
    return name in _NEVER or name.startswith(OURS)


def is_alias(name: str) -> bool:
    """Whether this computer could take the name for another, such as a hidden one."""
    if sys.platform == "win32":
        return bool(_NOT_ON_WINDOWS.fullmatch(name))
    return sys.platform == "darwin" and bool(_INVISIBLE.search(name))


def matcher(patterns: Iterable[str]) -> Ignores:
    """Of patterns in gitignore's syntax."""
    if not (lines := [_composed(line).strip() for line in patterns]):
        return lambda path: False
    import pathspec

    spec = pathspec.GitIgnoreSpec.from_lines(lines)
    return lambda path: spec.match_file(_composed(path))


def read_ignores(root: Path) -> Ignores:
    """A file that can't be understood stops everything, as it may be what keeps a secret out."""
    path = root / IGNORE_FILE
    if not os.path.lexists(path):
        return matcher(())
    try:
        if not path.is_file():
            raise ValueError("it is no plain file")
        if "\0" in (text := read_text(path)):
            raise ValueError("it isn't UTF-8")
        return matcher(text.splitlines())
    except (OSError, ValueError) as error:
        raise RequestRefused(
            f"Can't read {path} ({error}), so no file enters", "save it as UTF-8, a gitignore pattern a line"
        ) from None


def _composed(text: str) -> str:
    """macOS spells an accent as two characters, and editors as one."""
    import unicodedata

    return unicodedata.normalize("NFC", text)


def objection(path: str) -> str | None:
    """Why nothing that a guest writes at this path, which is to be relative, comes out."""
    parts = path.casefold().split("/")
    if (
        _UNPRINTABLE.search(path)
        or len(parts) > _DEEPEST
        or len(path) > 2000
        or not _SPECIAL.isdisjoint(parts)
    ):
        return "a name that can't be used"
    if sys.platform != "linux" and any(map(is_alias, parts)):
        return "a name that this computer can't use"
    if SETTINGS in parts or IGNORE_FILE in parts:
        return "only you may write zeish's settings"
    return "such a folder is never copied" if any(map(is_never_copied, parts)) else None
