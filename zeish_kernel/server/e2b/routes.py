"""E2B's three parts on our one port: the control API, the guest daemon, and the interpreter."""

from __future__ import annotations

from typing import Any

from zeish_kernel.server.e2b import control, filesystem, process, templates  # noqa: F401  # they register their methods
from zeish_kernel.server.e2b.base import Health
from zeish_kernel.server.e2b.interpreter import Contexts, Execute
from zeish_kernel.server.e2b.ports import ForAGuestsPort, Port
from zeish_kernel.server.e2b.rpc import Rpc
from zeish_kernel.server.e2b.transfers import Files
from zeish_kernel.server.e2b.volumes import RULES as VOLUMES


def rules() -> list[Any]:
    """They go first, since any path may be one that a server in a sandbox has."""
    return [
        (ForAGuestsPort(), Port),
        ("/execute", Execute),
        ("/contexts", Contexts, {"methods": ("GET", "POST")}),
        ("/contexts/(?P<id>[^/]+)", Contexts, {"methods": ("DELETE",)}),
        ("/contexts/(?P<id>[^/]+)/restart", Contexts, {"methods": ("POST",)}),
        ("/health", Health),
        ("/files", Files),
        *VOLUMES,
        (r"/(?P<name>(?:process\.Process|filesystem\.Filesystem)/\w+)", Rpc),
        *templates.RULES,
        *((path, control.Control, {"actions": actions}) for path, actions in control.ROUTES.items()),
        (
            r"(?:/v\d)?/(?:sandboxes/[^/]+/)?(?P<part>templates|secrets|paused-retention).*",
            control.Absent,
        ),
    ]
