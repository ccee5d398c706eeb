"""Forks: one body, run in many throw-away clones of a snapshot."""
