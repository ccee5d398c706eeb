"""The snapshot store: nodes and names in SQLite, content in immutable layer files."""
