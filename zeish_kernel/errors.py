"""The one tree of errors. Each message is a sentence that gives the cause and the cure."""


class ZeishError(Exception):
    """The base of every error that this package raises on purpose."""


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

    def __init__(self, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind


class SnapshotError(ZeishError):
    """A snapshot can't be taken, found or loaded."""


class SnapshotNotFound(SnapshotError):
    """No snapshot has that name or id in the caller's scope."""


class SnapshotMismatch(SnapshotError):
    """This host's VMM or CPU can't load the snapshot. Its files can still be taken out."""


class StoreFull(SnapshotError):
    """The disk that holds the store, or the scope's allowance, has no room."""


class RequestRefused(ZeishError):
    """The host won't do what a guest asked for."""
