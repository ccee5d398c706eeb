"""Verified downloads from a Debian mirror: its Release vouches for the index, and that for each package."""

import hashlib
import lzma
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
from debian.deb822 import Release

from zeish_kernel.base import downloads
from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import Progress
from zeish_kernel.errors import ImageError
from zeish_kernel.images.debian.index import Index, Package
from zeish_kernel.images.debian.mirrors import Mirrors, without_login

KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_INDEX = "main/binary-amd64/Packages.xz"
_ATTEMPTS = 3


class Archive:
    def __init__(self, home: Home, mirrors: Mirrors, progress: Progress) -> None:
        self._cache = home.folder("cache", "debian")
        self._mirrors = mirrors
        self._progress = progress

    def index(self) -> Index:
        self._progress("Reading Debian's package index")
        index = Index()
        with downloads.client() as client:
            for url, suite in self._mirrors.suites():
                release = self._release(client, url, suite)
                digest = next((e["sha256"] for e in release.get("SHA256", []) if e["name"] == _INDEX), None)
                # A signature alone would let a mirror pass off any other release, however old.
                if digest is None or release.get("Codename") != suite:
                    raise ImageError(
                        f"{without_login(url)} doesn't serve Debian {suite} for amd64",
                        "set ZEISH_DEBIAN_MIRROR to a mirror that does",
                    )
                file = self._fetch(client, f"{url}/dists/{suite}/{_INDEX}", digest)
                index.add(url, lzma.decompress(file.read_bytes()).decode())
        return index

    def download(self, packages: list[Package]) -> list[Path]:
        """The packages' files in the cache, in the same order."""
        files: list[Path] = []
        with downloads.client() as client, ThreadPoolExecutor(6) as pool:
            for file in pool.map(lambda package: self._fetch(client, package.url, package.sha256), packages):
                self._progress(f"Downloading Debian packages: {len(files) + 1}/{len(packages)}")
                files.append(file)
        return files

    def _release(self, client: httpx.Client, url: str, suite: str) -> Release:
        url = f"{url}/dists/{suite}/InRelease"
        keyring = Path(os.environ.get("ZEISH_DEBIAN_KEYRING") or KEYRING).absolute()
        if keyring.exists() and shutil.which("gpgv"):
            with _explained(url):
                signed = client.get(url).raise_for_status().content
            if text := _verified(signed, keyring, url):
                return Release(text)
        # With no key to check by, TLS has to vouch for the Release.
        url = url.replace("http://", "https://", 1)
        with _explained(url, "install gpgv and a current debian-archive-keyring, or use an https mirror"):
            response = client.get(url).raise_for_status()
            if any(hop.url.scheme != "https" for hop in (*response.history, response)):
                raise httpx.HTTPError("it redirects to plain http")
        return Release(response.content)

    def _fetch(self, client: httpx.Client, url: str, sha256: str) -> Path:
        file = self._cache / f"{sha256}{Path(url).suffix}"
        if file.exists() and _sha256(file) == sha256:
            return file
        with _explained(url), tempfile.TemporaryDirectory(dir=self._cache) as folder:
            draft = Path(folder, "draft")
            for attempt in range(1, _ATTEMPTS + 1):
                try:
                    with client.stream("GET", url) as response, draft.open("wb") as out:
                        out.writelines(response.raise_for_status().iter_bytes())
                    break
                except httpx.HTTPError as error:
                    final = isinstance(error, httpx.HTTPStatusError) and error.response.is_client_error
                    if final or attempt == _ATTEMPTS:
                        raise
                    time.sleep(attempt)
            if _sha256(draft) != sha256:
                raise ImageError(
                    f"{without_login(url)} doesn't match its checksum",
                    "the mirror may be in mid-update, so try again, or set ZEISH_DEBIAN_MIRROR to another",
                )
            draft.replace(file)
        return file


def _verified(signed: bytes, keyring: Path, url: str) -> bytes | None:
    """The text that a known key signed, or None if the keyring knows none of the signers."""
    command = ["gpgv", "--keyring", str(keyring), "--status-fd", "2", "--output", "-", "-"]
    done = subprocess.run(command, input=signed, capture_output=True)
    lines = done.stderr.splitlines()
    verdicts = {line.split()[1] for line in lines if line.startswith(b"[GNUPG:] ")}
    # Debian signs with several keys, and gpgv fails if it lacks any of them. One good signature is enough.
    if not verdicts & {b"BADSIG", b"ERROR", b"NODATA"}:
        if b"GOODSIG" in verdicts:
            return done.stdout
        if verdicts & {b"NO_PUBKEY", b"EXPKEYSIG"}:
            return None
    raise ImageError(
        f"{without_login(url)} has no valid signature", "set ZEISH_DEBIAN_MIRROR to another mirror"
    )


@contextmanager
def _explained(url: str, cure: str = "check the network, or set ZEISH_DEBIAN_MIRROR") -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        # A status error's own text repeats the URL, login included.
        why = f"HTTP {error.response.status_code}" if isinstance(error, httpx.HTTPStatusError) else error
        raise ImageError(f"Can't download {without_login(url)} ({why})", cure) from None


def _sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
