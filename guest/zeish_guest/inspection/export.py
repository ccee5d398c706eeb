"""Pickles variables for `%recover`, and gives the pickle out in pieces."""

from __future__ import annotations

import difflib
from typing import Any

from zeish_guest.shell import values

_PIECE = 8 << 20
_pickled = b""


def _pickle(namespace: dict[str, Any], names: list[str], shared: list[str]) -> dict[str, Any]:
    global _pickled
    for name in names:
        if name not in namespace:
            known = [other for other in namespace if isinstance(other, str) and not other.startswith("_")]
            return {"missing": name, "close": difflib.get_close_matches(name, known)}
    # An instance should come back as one of the present's class, unless that class is asked for too.
    wanted, defined = {name: namespace[name] for name in names}, values.definitions(namespace)
    ours = {id(item) for item in defined} - {id(item) for item in wanted.values()}
    same = [
        namespace[name] if name in namespace and id(namespace[name]) in ours else object() for name in shared
    ]
    try:
        _pickled = values.dumps(wanted, same)
    except Exception:
        for name, value in wanted.items():
            try:
                values.dumps(value, same)
            except Exception as error:
                return {"unpicklable": name, "why": str(error)[:300]}
        raise
    return {"size": len(_pickled)}


def answer(shell: Any, args: dict[str, Any]) -> tuple[dict[str, Any], list[bytes]]:
    if "names" in args:
        return _pickle(shell.user_ns, args["names"], args["shared"]), []
    return {}, [_pickled[args["at"] : args["at"] + _PIECE]]
