"""The SDK's exceptions, under E2B's names. Each has the code and the status that the HTTP API gives it."""

from __future__ import annotations

from functools import cached_property
from typing import Self

from zeish_kernel import errors
from zeish_kernel.api.records import Execution
from zeish_kernel.base.text import encodable


class SandboxException(errors.ZeishError):
    """The base of what the SDK raises."""

    code = "sandbox_error"
    status_code = 409


class InvalidArgumentException(SandboxException):
    """An argument or a setting can't be used."""

    code, status_code = "invalid_argument", 400


class MissingSecretException(InvalidArgumentException):
    """A paused sandbox needs the values that its message names."""

    code = "missing_secret"


class AuthenticationException(SandboxException):
    """The server doesn't take the key or the token."""

    code, status_code = "unauthenticated", 401


class NotFoundException(SandboxException):
    """There is no such snapshot, context, command or notebook."""

    code, status_code = "not_found", 404


class FileNotFoundException(NotFoundException):
    """The sandbox has nothing at that path."""

    code = "file_not_found"


class SandboxNotFoundException(NotFoundException):
    """The sandbox has ended, or is another process's."""

    code = "sandbox_not_found"


class TemplateException(SandboxException):
    """The image or the snapshot to start from is missing, or can't be built."""

    code, status_code = "template_error", 404


class TimeoutException(SandboxException):
    """A cell or a command ran past its `timeout`."""

    code, status_code = "timeout", 408
    execution: Execution | None = None
    """If it was a cell that timed out, all that it gave until then."""
    started = True
    """False for a cell that was still waiting for its turn, and so has done nothing."""

    @cached_property
    def stdout(self) -> str:
        return "".join(self.execution.logs.stdout) if self.execution else ""

    @cached_property
    def stderr(self) -> str:
        return "".join(self.execution.logs.stderr) if self.execution else ""

    def of_cell(self, execution: Execution, started: bool) -> Self:
        self.execution, self.started = execution, started
        return self


class SandboxNotRunningException(TimeoutException):
    """The sandbox is paused, or its machine has died."""

    code, status_code = "not_running", 409


class WentBackException(SandboxException):
    """The sandbox has lost what it did since its last pause. This call did nothing, and the next will work."""

    code = "went_back"


class NotEnoughSpaceException(SandboxException):
    """The sandbox's disk is full, or the host's, or its tenant's storage."""

    code, status_code = "not_enough_space", 507


class RateLimitException(SandboxException):
    """The server has had too many requests."""

    code, status_code = "rate_limited", 429


class CapacityException(RateLimitException):
    """The server or the tenant has as many machines, or open requests, as it may."""

    code = "at_capacity"


class CommandExitException(SandboxException):
    """A command ended with a status other than 0. It has the fields of a `CommandResult`."""

    def __init__(self, stderr: str, stdout: str, exit_code: int, error: str | None) -> None:
        super().__init__(f"Command exited with code {exit_code}")
        self.args = stderr, stdout, exit_code, error
        self.stderr, self.stdout, self.exit_code, self.error = stderr, stdout, exit_code, error

    def __str__(self) -> str:
        return f"Command exited with code {self.exit_code} and error:\n{self.stderr}"


class EmulationWarning(UserWarning):
    """The sandbox runs under QEMU's emulation, which is no security boundary."""


class WentBackWarning(UserWarning):
    """The sandbox ended without a pause or a kill, and has woken as its last pause left it."""


_GUEST_KINDS: dict[str, type[SandboxException]] = {
    "FileNotFoundError": FileNotFoundException,
    "NotFound": NotFoundException,
    "NoSpace": NotEnoughSpaceException,
    "Timeout": TimeoutException,
    **dict.fromkeys(
        ("ValueError", "LookupError", "FileExistsError", "IsADirectoryError", "NotADirectoryError"),
        InvalidArgumentException,
    ),
}
_CORE: list[tuple[type[errors.ZeishError], type[SandboxException]]] = [
    (errors.SettingsError, InvalidArgumentException),
    (errors.RequestRefused, InvalidArgumentException),
    (errors.SnapshotNotFound, NotFoundException),
    (errors.ContextNotFound, NotFoundException),
    (errors.StoreFull, NotEnoughSpaceException),
    (errors.ImageError, TemplateException),
]


def translated(error: errors.ZeishError) -> SandboxException:
    """One of the core's errors, as the SDK raises it."""
    if isinstance(error, SandboxException):
        return error
    kind = next((ours for theirs, ours in _CORE if isinstance(error, theirs)), SandboxException)
    if isinstance(error, errors.GuestError):
        kind = _GUEST_KINDS.get(error.kind, kind)
    return retyped(error, kind)


def retyped(error: errors.ZeishError, kind: type[SandboxException]) -> SandboxException:
    """The same cause and cure as another kind, without lone surrogates from a guest."""
    cause = error.cause if error.cure else str(error)
    return kind(encodable(cause), encodable(error.cure))


def from_code(code: str, cause: str, cure: str = "") -> SandboxException:
    """The exception that the HTTP API's `code` stands for."""
    kinds: list[type[SandboxException]] = [SandboxException]
    for kind in kinds:
        if kind.code == code:
            return kind(cause, cure)
        kinds += kind.__subclasses__()
    return SandboxException(cause, cure)
