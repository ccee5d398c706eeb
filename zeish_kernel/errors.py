"""The one tree of errors."""

import copy
from typing import Self


def _sentence(cause: str, cure: str) -> str:
    return f"{cause}: {cure}" if cure.endswith("?") else f"{cause}: {cure}."


class ZeishError(Exception):
    """The base of every error that this package raises on purpose. It reads as `cause: cure.`"""

    def __init__(self, cause: object = "", cure: str = "") -> None:
        super().__init__(_sentence(str(cause), cure) if cure else cause)
        self.cause = str(cause).removesuffix(".")
        """What went wrong, as a sentence without its full stop."""
        self.cure = cure
        """What to do about it, as a clause. It is empty where nothing is known to help."""

    @property
    def summary(self) -> str:
        """The cause and the cure with no full stop, to be quoted inside another sentence."""
        return f"{self.cause}: {self.cure}" if self.cure else self.cause

    def with_cure(self, step: str) -> Self:
        """A copy whose cure ends with one more step, which depends on who is told."""
        error = copy.copy(self)
        error.cure = f"{self.cure}, and {step}" if self.cure else step
        error.args = (_sentence(error.cause, error.cure),)
        return error


class InternalError(ZeishError):
    """A fault in this package, which cost only the request that met it."""


class SettingsError(ZeishError):
    """A setting has an unknown name or a value that can't be used."""


class HostError(ZeishError):
    """This host lacks a program, a permission or a resource."""


class ImageError(ZeishError):
    """An image can't be found, fetched, built or booted."""


class MachineError(ZeishError):
    """A machine didn't start, stopped answering or died."""


class GuestError(MachineError):
    """The guest refused a call. `kind` is its word for why, such as `FileNotFoundError`."""

    def __init__(self, cause: str, kind: str = "", *, cure: str = "") -> None:
        super().__init__(cause, cure)
        self.kind = kind


class SnapshotError(ZeishError):
    """A snapshot can't be taken, found or loaded."""


class SnapshotNotFound(SnapshotError):
    """No snapshot has that name or id in the caller's scope."""


class SnapshotMismatch(SnapshotError):
    """This host's VMM or CPU can't load the snapshot. Its files can still be taken out."""

    def __init__(self, cause: object = "", cure: str = "", *, reason: str = "") -> None:
        super().__init__(cause, cure)
        self.reason = reason or self.cause
        """The obstacle alone, as a clause that can follow "because"."""


class SnapshotDamaged(SnapshotError):
    """A file that a snapshot needs is missing, or isn't what was written. Nothing of it has been used."""


class StoreDamaged(SnapshotError):
    """The store's database is missing or damaged. Nothing is deleted until it has been repaired."""


class StoreFull(SnapshotError):
    """The disk that holds the store, or the scope's allowance, has no room."""


class ContextNotFound(ZeishError):
    """The machine has no code context with that id."""


class RequestRefused(ZeishError):
    """The host won't do what a guest asked for."""
