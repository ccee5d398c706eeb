"""Cells that run until a test lets them end."""

from server.running import until

UNTIL_GO = "get_ipython().system('echo begun; until rm go 2>/dev/null; do sleep 0.1; done')"
"""It waits, in a program of its own, for the file `go`."""


def begin(pool, box, code, **options):
    """The future of a cell that has printed something."""
    printed = []
    running = pool.submit(box.run_code, code, on_stdout=printed.append, **options)
    until(lambda: printed or (running.done() and running.result()))
    return running
