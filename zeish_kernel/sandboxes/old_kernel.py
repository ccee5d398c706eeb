"""Has a kernel from before 0.1.0 read a request's variables, as today's does."""

from __future__ import annotations

import inspect
from functools import cache

from zeish_guest.shell import cell_envs
from zeish_kernel.kernel.message import Message, silent_request

# A queued %restore may have put a later kernel in the old one's place.
_INSTALL = """
import sys, types, IPython
from zeish_guest.shell.agent import Agent

if not {"zeish_guest.shell.cell_envs", "zeish_guest.shell.cell_events"} & sys.modules.keys():
    module = types.ModuleType("zeish_guest.shell.cell_envs")
    exec(source, vars(module))
    module.install(IPython.get_ipython())
    sys.modules[module.__name__] = module

    def do_wake(self, *arguments, wake=Agent.do_wake):
        module.drop()
        return wake(self, *arguments)

    Agent.do_wake = do_wake
"""


@cache
def _code() -> str:
    return f"__import__('builtins').exec({_INSTALL!r}, {{'source': {inspect.getsource(cell_envs)!r}}})"


def envs_request() -> Message:
    """A silent cell to send before one that has variables. It holds none of them, so a snapshot may come between."""
    return silent_request(_code())
