"""The database's tables, and the steps that bring each format to the next."""

_FORMAT_1 = """
-- A layer's id stands for the content of its whole chain. Compaction changes `parent` and `file` only.
-- `boot` is the host's boot id until the file is known to be on disk.
CREATE TABLE layers (
    id TEXT PRIMARY KEY, kind TEXT NOT NULL, parent TEXT, file TEXT NOT NULL, bytes INTEGER NOT NULL,
    boot TEXT, digest TEXT);
CREATE TABLE nodes (
    id TEXT PRIMARY KEY, parent TEXT, created REAL NOT NULL, memory TEXT, disk TEXT NOT NULL,
    manifest TEXT NOT NULL, attachment TEXT);
CREATE TABLE states (node TEXT PRIMARY KEY REFERENCES nodes ON DELETE CASCADE, state BLOB NOT NULL);
CREATE TABLE refs (
    serial INTEGER PRIMARY KEY AUTOINCREMENT, scope TEXT NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL,
    node TEXT NOT NULL REFERENCES nodes ON DELETE CASCADE, owner TEXT NOT NULL, used REAL NOT NULL);
CREATE INDEX refs_by_name ON refs (scope, kind, name);
CREATE INDEX refs_by_node ON refs (node);
-- Nodes that a live process is using.
CREATE TABLE pins (owner TEXT NOT NULL, node TEXT NOT NULL REFERENCES nodes ON DELETE CASCADE);
CREATE TABLE scopes (id TEXT PRIMARY KEY, path TEXT NOT NULL, identity TEXT, current INTEGER NOT NULL);
-- What a kernel leaves for the one that restarts it.
CREATE TABLE notes (key TEXT PRIMARY KEY, value TEXT NOT NULL, used REAL NOT NULL);
"""

MIRRORED = {
    "layers": "{0}.id",
    "nodes": "{0}.id",
    "states": "{0}.node",
    "refs": "{0}.serial || '-' || {0}.node",
    "scopes": "{0}.id",
}
"""The tables whose rows `mirror.py` copies to files, each with the SQL for a row's key."""

MIRROR_ALL = "".join(
    f"INSERT INTO unmirrored (source, key) SELECT '{table}', {key.format(table)} FROM {table};"
    for table, key in MIRRORED.items()
)

_FORMAT_2 = f"""
-- Rows that have been written or deleted since their files in the mirror were.
CREATE TABLE unmirrored (source TEXT NOT NULL, key TEXT NOT NULL, taken INTEGER NOT NULL DEFAULT 0);
{MIRROR_ALL}
"""

# The tables stay. The number alone keeps out 0.1.0, which would otherwise start beside a later version.
_FORMAT_3 = ""

STEPS = (_FORMAT_1, _FORMAT_2, _FORMAT_3)
FORMAT = len(STEPS)

# They belong to the connection, not the file, so a change by any other hand shows as damage.
TRIGGERS = "".join(
    f"""CREATE TEMP TRIGGER {table}_{event} AFTER {event} ON main.{table}
    BEGIN INSERT INTO unmirrored (source, key) VALUES ('{table}', {key.format(row)}); END;"""
    for table, key in MIRRORED.items()
    for event, row in (("INSERT", "new"), ("UPDATE", "new"), ("DELETE", "old"))
)


def upgrade(found: int) -> str:
    """A script that brings a database of that format to today's. An empty file has format 0."""
    steps = "".join(STEPS[found:])
    return f"PRAGMA journal_mode = WAL; BEGIN IMMEDIATE; {steps} PRAGMA user_version = {FORMAT}; COMMIT;"
