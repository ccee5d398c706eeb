"""Carries out the operations on this host's machines, for the embedded SDK and for the server alike."""

from zeish_kernel.sandboxes import (  # noqa: F401
    code,
    commands,
    contexts,
    desktop,
    files,
    lifecycle,
    logs,
    metrics,
    network,
    notebooks,
    pausing,
    secrets,
    snapshots,
    variables,
    volumes,
)
from zeish_kernel.sandboxes.host import Host

__all__ = ["Host"]
