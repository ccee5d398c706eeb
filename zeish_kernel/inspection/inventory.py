"""A snapshot's variables, files and packages. A guest wrote them, so each field is checked and bounded."""

from __future__ import annotations

from functools import cached_property
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from zeish_kernel.errors import GuestError
from zeish_kernel.inspection.reader import Reader

Text = Annotated[str, Field(max_length=200)]
Path = Annotated[str, Field(max_length=4096)]
Size = Annotated[int, Field(ge=0, lt=1 << 63)]


class Variable(BaseModel):
    type: Text
    shape: Text
    preview: Text
    checksum: int
    whole: bool
    """Whether the checksum covers all of it. It can't see into a generator, say, or an open file."""


class File(BaseModel):
    size: Size
    mtime: int
    mode: int
    checksum: int | None = None
    removed: bool
    """It is the mark that hides a file or a folder of the image."""
    from_image: bool
    from_host: bool
    """It is one of the project's, as it was before the kernel began."""


class Inventory(BaseModel):
    variables: Annotated[dict[Text, Variable], Field(max_length=2000)]
    more: Size
    """How many variables were left out."""
    files: Annotated[dict[Path, File], Field(max_length=50_000)]
    """Only those that differ from the image."""
    complete: bool
    awaited: Annotated[set[Path], Field(max_length=50_000)]
    """The folders whose files were still to come from the host."""
    packages: Annotated[dict[Text, Text], Field(max_length=20_000)]

    @cached_property
    def weight(self) -> int:
        """Roughly the bytes that it takes."""
        return sum(
            500 + len(name)
            for names in (self.variables, self.files, self.awaited, self.packages)
            for name in names
        )


async def take(reader: Reader) -> Inventory:
    disk, variables = await reader.ask("disk"), await reader.ask("variables")
    try:
        return Inventory.model_validate({**disk.data, **variables.data})
    except ValidationError:
        raise GuestError("The snapshot's guest described itself in a way that can't be read.") from None
