"""The steps that clones of a notebook have taken in other processes. Each is a note in the notebook's scope."""

from __future__ import annotations

import json
from typing import Any

from zeish_kernel.base.locks import is_held
from zeish_kernel.store.names import OF_BRANCH, OF_FORK
from zeish_kernel.store.records import Ref
from zeish_kernel.store.step_files import StepFiles
from zeish_kernel.store.store import Store

MOST_STEPS = 500
MOST_SNAPSHOTS = 20
"""For each branch, and as many for its forks. The newest are kept."""
_BELOW = "key > ?1 AND key < ?1 || '~'"
_HELD = "scope = ? AND kind = 'held' AND name > ?2 AND name < ?2 || '~'"


def _prefix(scope: str, branch: str | None = None) -> str:
    return f"branch {json.dumps(scope)} " + (f"{json.dumps(branch)} " if branch else "")


def ref(scope: str, branch: str, step: str = "", *, is_fork: bool = False) -> Ref:
    return Ref(scope, "held", f"{OF_BRANCH}{branch} {step}{OF_FORK * is_fork}")


def outputs(store: Store, scope: str) -> StepFiles:
    """Apart from the notebook's own, which no clone's output may displace."""
    return StepFiles(store, f"branches of {scope}")


def put(store: Store, scope: str, step: dict[str, Any], notebook: str) -> None:
    """The name that the `notebook` had is in that of the clone's output folder."""
    prefix = _prefix(scope, step["branch"])
    with store.needing_room(), store.db.transaction() as db:
        store.set_note(prefix + step["id"], json.dumps([store.owner, step, notebook]))
        oldest = f"SELECT key FROM notes WHERE {_BELOW} ORDER BY used DESC LIMIT -1 OFFSET {MOST_STEPS}"
        db.execute(f"DELETE FROM notes WHERE key IN ({oldest})", (prefix,))
        oldest = f"""SELECT serial FROM refs WHERE {_HELD} AND (name GLOB '*{OF_FORK}') = ?3
            ORDER BY serial DESC LIMIT -1 OFFSET {MOST_SNAPSHOTS}"""
        kinds = [(scope, ref(scope, step["branch"]).name, is_fork) for is_fork in (False, True)]
        db.executemany(f"DELETE FROM refs WHERE serial IN ({oldest})", kinds)


def notebooks(store: Store, scope: str, branch: str) -> set[str]:
    rows = store.db.connection.execute(f"SELECT value FROM notes WHERE {_BELOW}", (_prefix(scope, branch),))
    return {json.loads(text)[2] for (text,) in rows.fetchall()}


def listing(store: Store, scope: str) -> list[dict[str, Any]]:
    """One that was running when its process ended counts as stopped."""
    rows = store.db.connection.execute(f"SELECT value FROM notes WHERE {_BELOW}", (_prefix(scope),))
    return [
        step | {"outcome": "stopped"}
        if step["outcome"] == "running" and not is_held(store.owners / owner)
        else step
        for owner, step, _ in (json.loads(text) for (text,) in rows.fetchall())
    ]


def stamp(store: Store, scope: str) -> object:
    """It changes whenever the listing does."""
    query = f"SELECT count(*), max(used) FROM notes WHERE {_BELOW}"
    return store.db.connection.execute(query, (_prefix(scope),)).fetchone()


def remove(store: Store, scope: str, branch: str) -> None:
    with store.needing_room(), store.db.transaction() as db:
        db.execute(f"DELETE FROM notes WHERE {_BELOW}", (_prefix(scope, branch),))
        db.execute(f"DELETE FROM refs WHERE {_HELD}", (scope, ref(scope, branch).name))


def move(store: Store, source: str, destination: str) -> None:
    """Inside the transaction that gives their snapshots to another scope."""
    query = f"UPDATE OR REPLACE notes SET key = ?2 || substr(key, length(?1) + 1) WHERE {_BELOW}"
    store.db.connection.execute(query, (_prefix(source), _prefix(destination)))
