"""The present's side of `%recover`: it takes a clone's pickle in pieces, and unpickles it."""

from __future__ import annotations

from typing import Any

from zeish_guest.shell import values
from zeish_guest.shell.host import MagicError, request

pieces: list[bytes] = []
"""The agent adds to it while the cell waits."""


def recover(namespace: dict[str, Any], names: list[str], source: str | None, new: str | None) -> str:
    """Sets all the variables, or none. Returns the host's words for where they came from."""
    defined = {id(item) for item in values.definitions(namespace)}
    shared = {name: item for name, item in list(namespace.items()) if id(item) in defined and name[:1] != "_"}
    try:
        answer, _ = request("recover", names=names, source=source, shared=list(shared), python=values.PYTHON)
        pickled = b"".join(pieces)
    finally:
        pieces.clear()
    try:
        found = values.loads(pickled, [namespace, *shared.values()])
    except Exception as error:
        raise MagicError(
            f"The snapshot's value can't be unpickled here ({error}): `%restore` that snapshot instead."
        ) from None
    namespace.update({new or name: found[name] for name in names})
    return str(answer["source"])
