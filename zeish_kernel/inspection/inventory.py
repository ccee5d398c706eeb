"""A snapshot's variables, files and packages. A guest wrote them, so each field is checked and bounded."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from zeish_kernel.base.fields import Answer
from zeish_kernel.inspection.reader import Reader
from zeish_kernel.link import Reply

_TEXT, _PATH, _MOST_FILES = 200, 4096, 50_000
_SIZES = range(1 << 63)


@dataclass
class Variable:
    type: str
    shape: str
    preview: str
    checksum: int
    whole: bool
    """Whether the checksum covers all of it. It can't see into a generator, say, or an open file."""


@dataclass
class File:
    size: int
    mtime: int
    mode: int
    checksum: int | None
    removed: bool
    """It is the mark that hides a file or a folder of the image."""
    from_image: bool
    from_host: bool
    """It is one of the project's, as it was before the kernel began."""
    arrived: str = ""
    """The size and the time of what the host last sent there."""


@dataclass
class Inventory:
    variables: dict[str, Variable]
    more: int
    """How many variables were left out."""
    files: dict[str, File]
    """Only those that differ from the image."""
    complete: bool
    awaited: set[str]
    """The folders whose files were still to come from the host."""
    packages: dict[str, str]
    taken: set[str] = field(default_factory=set)
    """The files that the host has removed."""

    @cached_property
    def weight(self) -> int:
        """Roughly the bytes that it takes."""
        return sum(
            500 + len(name)
            for names in (self.variables, self.files, self.awaited, self.packages, self.taken)
            for name in names
        )


def _variable(one: Answer) -> Variable:
    kind, shape, preview = (one.text(name, _TEXT) for name in ("type", "shape", "preview"))
    return Variable(kind, shape, preview, one.number("checksum"), one.flag("whole"))


def _file(one: Answer) -> File:
    facts = one.number("size", _SIZES), one.number("mtime"), one.number("mode"), one.whole("checksum")
    return File(
        *facts, one.flag("removed"), one.flag("from_image"), one.flag("from_host"), one.text("arrived", _TEXT)
    )


def variables(reply: Reply) -> dict[str, Variable]:
    listed = Answer(reply.data).inner("variables")
    return {name: _variable(listed.inner(name)) for name in listed.names(2000, _TEXT)}


async def take(reader: Reader) -> Inventory:
    told = Answer((await reader.ask("disk")).data | (reply := await reader.ask("variables")).data)
    files, packages = map(told.inner, ("files", "packages"))
    return Inventory(
        variables(reply),
        told.number("more", _SIZES),
        {path: _file(files.inner(path)) for path in files.names(_MOST_FILES, _PATH)},
        told.flag("complete"),
        set(told.texts("awaited", _MOST_FILES, _PATH)),
        {name: packages.text(name, _TEXT) for name in packages.names(20_000, _TEXT)},
        set(told.texts("taken", _MOST_FILES, _PATH)),
    )
