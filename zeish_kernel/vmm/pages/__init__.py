"""Finds the pages that a VMM has changed in its private mapping of the memory file, from outside it."""
