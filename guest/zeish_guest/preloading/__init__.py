"""Modules that are imported before any cell, and that no cell can tell from those it imports itself.

`recorder` imports them and notes all that they read. They then wait outside `sys.modules`. At the first `import`,
`waiting` hands one over if all of that still holds, and otherwise lets Python import it anew.
"""
