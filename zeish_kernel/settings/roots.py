"""Finds a project's root, and knows the folders that are too broad to show to a guest."""

from __future__ import annotations

import os
from pathlib import Path

from zeish_kernel.errors import SettingsError

_SHARED = {"/tmp", "/var", "/var/tmp", "/home", "/root", "/etc", "/usr", "/opt", "/mnt", "/media", "/srv"}
_SHARED_ON_MACOS = {"/Volumes", "/private", "/private/tmp", "/private/var", "/private/etc", "/Library"}
# The guest has its own files or filesystems there.
_GUESTS_OWN = ("/bin", "/dev", "/etc", "/lib", "/opt", "/proc", "/run", "/sbin", "/sys", "/usr", "/var/lib")


def is_broad(folder: Path) -> bool:
    """Whether it is a home or a system folder."""
    return (
        Path.home().resolve().is_relative_to(folder)
        or str(folder) in _SHARED | _SHARED_ON_MACOS
        or folder.parent in (Path("/home"), Path("/Users"), folder)
    )


def project_root(folder: Path) -> Path | None:
    """The nearest folder, from this one up, with `.git` or `pyproject.toml`. Never home, nor one above it."""
    home = Path.home().resolve()
    for candidate in (folder, *folder.parents):
        if home.is_relative_to(candidate):
            break
        # A guest can write a pyproject.toml into its output folder.
        if "zeish-out" not in candidate.parts and any(
            os.path.exists(candidate / mark) for mark in (".git", "pyproject.toml")
        ):
            return candidate
    return None


def workspace_root(start: Path, chosen: str) -> Path:
    """For a kernel that starts in the resolved folder `start`. `chosen` is the setting."""
    if not chosen:
        root = project_root(start) or start
        hidden = any(part[0] == "." for part in start.relative_to(root).parts)
        return start if hidden or is_broad(root) else root
    root = (start / Path(os.path.expanduser(chosen))).resolve()
    if not root.is_dir():
        raise SettingsError(f"`workspace_root` is {root}, which is no folder", "name one that exists")
    if is_broad(root):
        raise SettingsError(
            f"`workspace_root` is {root}, a home or system folder", "name a project's folder inside it"
        )
    return root


def guest_root(root: Path) -> str:
    """Where a guest has a workspace's root."""
    taken = root.drive or is_broad(root) or any(root.is_relative_to(folder) for folder in _GUESTS_OWN)
    return "/workspace" if taken else str(root)
