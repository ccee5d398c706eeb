"""The workspace: the host's files that a kernel may read, and the files that it gives back."""

from zeish_kernel.workspace.workspace import Workspace

__all__ = ["Workspace"]
