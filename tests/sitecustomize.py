"""Where `tests/` is on PYTHONPATH, as in the nested host, SIGUSR1 has a relay say what it waits for."""

import importlib
import signal
import sys

if "zeish_provisioner" in sys.orig_argv:
    signal.signal(signal.SIGUSR1, lambda *caught: importlib.import_module("hangs").write_evidence())
