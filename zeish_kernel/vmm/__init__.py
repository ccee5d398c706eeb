"""The drivers, a folder each; their registry; and the one function that launches their processes."""
