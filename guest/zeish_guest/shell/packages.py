"""The Python packages of this machine, for `%vm keep`."""

from __future__ import annotations

import os
import site
from importlib import metadata
from typing import Any

from zeish_guest import local


def listing() -> dict[str, Any]:
    """`added` has the versions of the new ones from an index, and `from_elsewhere` the names of the other new ones."""
    added, present, from_elsewhere = [], [], []
    for folder in (site.getusersitepackages(), *site.getsitepackages()):
        written = local.WRITTEN + os.path.realpath(folder)
        new = {package.metadata["Name"] for package in metadata.distributions(path=[written])}
        for package in metadata.distributions(path=[folder]):
            if not (name := package.metadata["Name"]) or name in present:
                continue
            present.append(name)
            # apt's packages have no installer, and one from a folder or a URL may share its name with a stranger's.
            if name in new and package.read_text("INSTALLER") and not package.read_text("direct_url.json"):
                added.append(f"{name}=={package.version}")
            elif name in new:
                from_elsewhere.append(name)
    return {"added": added, "present": present, "from_elsewhere": from_elsewhere}
