"""The pinned download of Firecracker from its makers."""

import hashlib
import io
import os
import tarfile
from dataclasses import dataclass
from pathlib import Path

from zeish_kernel.base.locks import locked
from zeish_kernel.base.progress import Progress
from zeish_kernel.errors import HostError

MAX_ARCHIVE = 128 << 20


@dataclass(frozen=True)
class Release:
    version: str
    sha256: str
    """Of the archive."""
    site: str = "https://github.com/firecracker-microvm/firecracker/releases/download"

    @property
    def url(self) -> str:
        return f"{self.site}/v{self.version}/firecracker-v{self.version}-x86_64.tgz"

    @property
    def member(self) -> str:
        return f"release-v{self.version}-x86_64/firecracker-v{self.version}-x86_64"


PINNED = Release("1.16.1", "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6")


def install(release: Release, program: Path, progress: Progress) -> None:
    """Put the release's binary at `program`, unless it is there. A failure leaves no file there."""
    with locked(program.with_name("lock"), waiting=lambda: progress("Waiting for Firecracker's download")):
        if program.exists():
            return
        progress(f"Downloading Firecracker {release.version}")
        archive = _fetch(release)
        if (found := hashlib.sha256(archive).hexdigest()) != release.sha256:
            raise _failure(release, f"its sha256 is {found}, not {release.sha256}")
        part = program.with_suffix(".part")
        try:
            with tarfile.open(fileobj=io.BytesIO(archive)) as files, part.open("wb") as target:
                if not (source := files.extractfile(release.member)):
                    raise KeyError(release.member)
                target.write(source.read())
                target.flush()
                os.fchmod(target.fileno(), 0o755)
                os.fsync(target.fileno())
            part.replace(program)
        except (KeyError, tarfile.TarError) as error:
            raise _failure(release, f"it holds no {release.member}") from error
        except OSError as error:
            raise HostError(f"Can't write {program} ({error.strerror})", "make room in ZEISH_HOME") from error
        finally:
            part.unlink(missing_ok=True)


def _fetch(release: Release) -> bytes:
    import httpx

    from zeish_kernel.base import downloads

    archive = bytearray()
    try:
        with downloads.client() as client, client.stream("GET", release.url) as reply:
            if reply.status_code != 200:
                raise _failure(release, f"the server answered {reply.status_code}")
            for chunk in reply.iter_bytes():
                archive += chunk
                if len(archive) > MAX_ARCHIVE:
                    raise _failure(release, f"it is larger than {MAX_ARCHIVE >> 20} MiB")
    except httpx.HTTPError as error:
        raise _failure(release, str(error) or type(error).__name__) from error
    return bytes(archive)


def _failure(release: Release, cause: str) -> HostError:
    return HostError(
        f"Can't download Firecracker from {release.url} ({cause})",
        "check the network and try again, or put `firecracker` on PATH",
    )
