"""Snapshots leaving and entering a store: whole as one archive, or just their files."""
