"""A snapshot holds the sandboxd of its day. A machine chooses its adapter from the hello, and nothing else asks."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from zeish_guest import wire
from zeish_kernel.errors import RequestRefused
from zeish_kernel.link import Reply

_FEATURES = {
    "commands.resize": "terminals",
    "data.serve": "`data_folders`",
    "kernels.start": "code contexts",
}
_UNKNOWING: dict[str, dict[str, Any]] = {
    "activity": {"by": "its snapshot from before 0.2.0, until a restart"},
    "lookups": {"network": True},
    "installed": {"digest": ""},
    "variables": {},  # its next wake brings them
}
_STAND_INS: dict[str, dict[str, Any]] = {"kernels.languages": {"items": ["python"]}, "kernels.stop": {}}
_IGNORED = {"commands.run": ("pty", "terminals"), "files.write": ("metadata", "file metadata")}
_READ_ENVS = """
import sys, types, IPython
from zeish_guest.shell.agent import Agent

if "zeish_guest.shell.cell_envs" not in sys.modules:
    module = types.ModuleType("zeish_guest.shell.cell_envs")
    exec(source, vars(module))
    module.install(IPython.get_ipython())
    sys.modules[module.__name__] = module

    def do_wake(self, *arguments, wake=Agent.do_wake):
        module.drop()
        return wake(self, *arguments)

    Agent.do_wake = do_wake
"""


class Sandboxd:
    """Today's."""

    has_workspace = True
    """Whether it serves today's. If not, a process beside it does."""
    is_current = True
    """If not, a restart boots again, which gives today's sandboxd and today's CPU."""
    knows_homes = True
    """Whether its file calls read `~` and a user."""
    has_volumes = True

    @staticmethod
    def of(abilities: Container[str]) -> Sandboxd:
        if "tree.begin" in abilities:
            return Sandboxd() if "volume.begin" in abilities else _Third()
        return _Second() if "kernels.start" in abilities else _First(abilities)

    def check(self, service: str, args: dict[str, Any] | None = None) -> None:
        """Refuse, by name, what it lacks or would silently leave out."""

    def stand_in(self, service: str) -> Reply | None:
        """The answer to a call that needn't reach it."""
        return None

    def amended(self, service: str, reply: Reply) -> Reply:
        return reply

    def before_envs(self) -> str:
        """Code that its kernel must run before a cell that has variables of its own."""
        return ""


class _Third(Sandboxd):
    """That of the builds between 0.1.0 and 0.2.0."""

    has_volumes = False


class _Second(_Third):
    """That of 0.1.0."""

    has_workspace = is_current = False

    def stand_in(self, service: str) -> Reply | None:
        return Reply(_UNKNOWING[service], []) if service in _UNKNOWING else None


class _First(_Second):
    """That of the builds before 0.1.0. It has one Python, and ends with it."""

    knows_homes = False

    def __init__(self, abilities: Container[str]) -> None:
        self._abilities = abilities

    def check(self, service: str, args: dict[str, Any] | None = None) -> None:
        name, feature = _IGNORED.get(service, ("", ""))
        if "." in service and not service.startswith("jupyter.") and service not in self._abilities:
            feature = _FEATURES.get(service, f"`{service}`")
        elif not (args and args.get(name)):
            return
        raise RequestRefused(
            f"This machine is from a snapshot made before 0.1.0, which has no {feature}",
            "copy its files into a new machine",
        )

    def stand_in(self, service: str) -> Reply | None:
        return Reply(_STAND_INS[service], []) if service in _STAND_INS else super().stand_in(service)

    def amended(self, service: str, reply: Reply) -> Reply:
        if service == "wake":
            reply.data["contexts"] = [
                {"id": wire.DEFAULT_CONTEXT, "language": "python", "cwd": "", "running": True}
            ]
        return reply

    def before_envs(self) -> str:
        import inspect

        from zeish_guest.shell import cell_envs

        return f"__import__('builtins').exec({_READ_ENVS!r}, {{'source': {inspect.getsource(cell_envs)!r}}})"
