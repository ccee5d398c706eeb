"""SQL stays in the store, and off the event loop."""

import asyncio
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_no_source_outside_the_store_touches_the_database():
    sources = [file for folder in ("zeish_kernel", "provisioner") for file in (ROOT / folder).rglob("*.py")]
    using = {file for file in sources if re.search(r"import sqlite3|\.db\.\w+", file.read_text())}
    own = {ROOT / "zeish_kernel/workspace" / name for name in ("ledger.py", "volumes/volume.py")}  # databases
    assert {file.parent.name for file in using - own} == {"store"}


async def test_every_test_refuses_sql_on_an_event_loop(store):
    with pytest.raises(RuntimeError, match="event loop"):
        store.note("key")


async def test_the_loop_goes_on_while_another_process_holds_the_lock(store):
    with closing(sqlite3.connect(store.folder / "store.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        writing = asyncio.create_task(store.call(store.set_note, "key", "value"))
        await asyncio.sleep(0.2)
        assert not writing.done()
    await writing
    assert await store.call(store.note, "key") == "value"
