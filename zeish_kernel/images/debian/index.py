"""Debian's package index: what there is, and what each package needs."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from debian.arfile import ArFile
from debian.deb822 import Deb822, PkgRelation
from debian.debian_support import Version

from zeish_kernel.errors import ImageError
from zeish_kernel.images.tree import Tree, decompress


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    url: str
    sha256: str
    needs: tuple[tuple[str, ...], ...]
    """Each item is a set of alternatives, the preferred one first."""
    provides: tuple[str, ...]


class Index:
    """Stanzas are parsed on demand: parsing all 70,000 would take longer than the downloads."""

    def __init__(self) -> None:
        self._stanzas: dict[str, list[tuple[str, str]]] = {}
        self.essential: list[str] = []

    def add(self, mirror: str, text: str) -> None:
        for stanza in text.split("\n\n"):
            if match := re.search(r"^Package: (\S+)", stanza, re.MULTILINE):
                self._stanzas.setdefault(match[1], []).append((mirror, stanza))
                if "\nEssential: yes" in stanza:
                    self.essential.append(match[1])

    def newest(self, name: str) -> Package:
        if name not in self._stanzas:
            raise ImageError(f"The Debian mirror lacks {name}", "set ZEISH_DEBIAN_MIRROR to a full mirror")
        return max((_parse(*each) for each in self._stanzas[name]), key=lambda found: Version(found.version))

    def closure(self, names: Iterable[str]) -> list[Package]:
        """These packages and all that they need. One release is consistent, so dpkg alone checks versions."""
        chosen = [self.newest(name) for name in dict.fromkeys(names)]
        have = {name for package in chosen for name in (package.name, *package.provides)}
        for package in chosen:  # The list grows as the loop runs.
            for options in package.needs:
                if have.isdisjoint(options):
                    real = next((name for name in options if name in self._stanzas), None)
                    chosen.append(self.newest(real or self._provider(options[0])))
                    have.update((chosen[-1].name, *chosen[-1].provides))
        return chosen

    def _provider(self, virtual: str) -> str:
        for name, stanzas in self._stanzas.items():
            if virtual in stanzas[0][1] and virtual in self.newest(name).provides:
                return name
        return virtual


def unpack(deb: Path, tree: Tree, folder: Path) -> None:
    """Add a package's files to a tree, running none of its scripts. `folder` holds the bytes."""
    data = next(member for member in ArFile(str(deb)).getmembers() if member.name.startswith("data.tar"))
    layer = folder / f"{deb.stem}.tar"
    decompress(data, layer)  # type: ignore[arg-type]
    data.close()
    tree.apply(layer)


def _parse(mirror: str, stanza: str) -> Package:
    fields = Deb822(stanza)

    def relations(*keys: str) -> tuple[tuple[str, ...], ...]:
        groups = (
            group for key in keys if key in fields for group in PkgRelation.parse_relations(fields[key])
        )
        return tuple(tuple(option["name"] for option in group) for group in groups)

    return Package(
        name=fields["Package"],
        version=fields["Version"],
        url=f"{mirror}/{fields['Filename']}",
        sha256=fields["SHA256"],
        needs=relations("Pre-Depends", "Depends"),
        provides=tuple(group[0] for group in relations("Provides")),
    )
