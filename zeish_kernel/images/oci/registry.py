"""Pulling from a registry. skopeo does the protocol, so the user's logins, mirrors and trust policy apply."""

import re
import subprocess
from pathlib import Path

from zeish_kernel.base.programs import require
from zeish_kernel.base.progress import Progress
from zeish_kernel.errors import ImageError
from zeish_kernel.images import stopping
from zeish_kernel.images.programs import last_words

_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3})(:\d+)?/")
_CURES = (
    (
        r"(?i)too ?many ?requests|rate limit",
        "the registry limits pulls, so wait, raise the limit with `skopeo login`, or name a mirror in registries.conf",
    ),
    (r"no image found in (manifest list|image index)", "use an image that is built for linux/amd64"),
    (r"unauthorized|authentication required|denied|username/password", "check its name, or `skopeo login`"),
    (r"manifest unknown|name unknown|not found", "check its name and tag"),
    (
        r"invalid reference|invalid source name",
        "give [REGISTRY/]NAME[:TAG], a path, or one of `zeish image ls`",
    ),
    (r"x509|HTTP response to HTTPS", "add its CA under ~/.config/containers/certs.d"),
    (r"(?i)digest did not match", "the registry's copy is damaged, so push it again"),
)


def pull(reference: str, layout: Path, blobs: Path, progress: Progress) -> None:
    """Make an OCI layout whose blobs are in the shared folder `blobs`. Those already there aren't fetched."""
    command = _skopeo("copy", "--src-tls-verify=false", reference)
    # The layout's name is relative because skopeo would cut a path at its first colon.
    command += ["--remove-signatures", "--dest-shared-blob-dir", str(blobs), f"oci:{layout.name}:pulled"]
    progress(f"Pulling {reference}")
    last = ""
    with (
        subprocess.Popen(
            command,
            cwd=layout.parent,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process,
        stopping.watching(process),
    ):
        assert process.stdout
        for last in process.stdout:
            if last.startswith("Copying"):
                progress(f"Pulling {reference}: {last_words(last)[:32]}")
    if process.returncode:
        raise _failure(reference, last)


def config(reference: str) -> bytes:
    """As the registry has it. `pull` converts it to OCI's format."""
    command = [*_skopeo("inspect", "--tls-verify=false", reference), "--config", "--raw"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        raise _failure(reference, done.stderr.decode(errors="replace"))
    return done.stdout


def _skopeo(action: str, insecure: str, reference: str) -> list[str]:
    program = require("skopeo", "skopeo", f"{reference!r} is no local image or file, and pulling it")
    command = [program, "--override-os", "linux", "--override-arch", "amd64", action, "--retry-times", "2"]
    if _LOOPBACK.match(reference):
        # As with Docker, a registry on this machine needs no certificate.
        command.append(insecure)
    # skopeo refuses NAME:TAG@DIGEST, where the digest alone decides.
    return [*command, "docker://" + re.sub(r":[\w.-]+(@\w+:\w+)$", r"\1", reference)]


def _failure(reference: str, last: str) -> ImageError:
    why = last_words(last.rpartition(' msg="')[2].rstrip('"\n').replace('\\"', "'"))
    cure = next((cure for sign, cure in _CURES if re.search(sign, why)), "check its name and the network")
    return ImageError(f"Can't pull {reference} ({why})", cure)
