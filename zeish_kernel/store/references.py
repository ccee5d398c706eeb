"""Writes a reference, inside a transaction that may also publish its node."""

import time
from pathlib import Path

from zeish_kernel.base.locks import is_held
from zeish_kernel.errors import StoreFull
from zeish_kernel.store.connection import Connection
from zeish_kernel.store.records import Ref

GENERATIONS = 4
"""A name's targets that are kept: NAME, NAME~1, NAME~2 and NAME~3."""
MAX_NAMES = 1000


def point(db: Connection, ref: Ref, node_id: str, own: Path) -> None:
    """`own` is the owner's folder. A user's name keeps its last few targets; the package's own keep one."""
    key = (ref.scope, ref.kind, ref.name)
    same = "scope = ? AND kind = ? AND name = ?"
    if ref.kind == "name":
        others = "SELECT count(DISTINCT name) FROM refs WHERE scope = ? AND kind = ? AND name != ?"
        if db.execute(others, key).fetchone()[0] >= MAX_NAMES:
            raise StoreFull(f"This scope has its {MAX_NAMES} names", "remove some with `%snapshots rm NAME`")
    elif ref.name:
        db.execute(f"DELETE FROM refs WHERE {same}", key)
    db.execute(f"DELETE FROM refs WHERE {same} AND node = ?", (*key, node_id))
    db.execute("INSERT INTO refs VALUES (NULL, ?, ?, ?, ?, ?, ?)", (*key, node_id, own.name, time.time()))
    if ref.kind == "name":
        seen = set()
        rows = db.execute(f"SELECT serial, owner FROM refs WHERE {same} ORDER BY serial DESC", key)
        for age, (serial, owner) in enumerate(rows.fetchall()):
            # Another live kernel's newest target is what the name means to that kernel.
            if age >= GENERATIONS and (owner in seen or not is_held(own.with_name(owner))):
                db.execute("DELETE FROM refs WHERE serial = ?", (serial,))
            seen.add(owner)
