"""The one check between a client and a server. Each gives the other its version in a header."""

from zeish_kernel.api.exceptions import SandboxException

HEADER = "Zeish-Version"


class VersionMismatch(SandboxException):
    code, status_code = "version_mismatch", 400


def check(*, client: str | None, server: str | None) -> None:
    """Their first two numbers must agree. None is a side that sent no header, as none did before 0.2.0."""
    client, server = (version[:40] if version else "0.1.0 or earlier" for version in (client, server))
    if client.split(".")[:2] != server.split(".")[:2]:
        raise VersionMismatch(
            f"The server has zeish-kernel {server}, and this client has {client}",
            "install the same version on both, and restart the one that you changed",
        )
