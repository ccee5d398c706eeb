"""Carries out the operations on this host's machines, for the embedded SDK and for the server alike."""

from zeish_kernel.sandboxes import code, commands, contexts, desktop, files, lifecycle, snapshots  # noqa: F401
from zeish_kernel.sandboxes.host import Host

__all__ = ["Host"]
