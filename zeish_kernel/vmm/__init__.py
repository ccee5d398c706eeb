"""The VMM drivers, and the one function that launches their processes."""
