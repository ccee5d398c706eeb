"""The host's side of each magic, and how its result looks."""
