"""Verified downloads from a Debian mirror: its Release vouches for the index, and that for each package."""

import hashlib
import lzma
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pysequoia
from debian.deb822 import Release

from zeish_kernel.base import downloads, host_packages
from zeish_kernel.base.addresses import without_login
from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import Progress
from zeish_kernel.errors import HostError, ImageError
from zeish_kernel.images.debian import mirrors
from zeish_kernel.images.debian.index import Index, Package
from zeish_kernel.indexes import apt

KEYS = Path(__file__).with_name("keys.asc")
"""The public keys of Debian 13's archive, from its package debian-archive-keyring."""
_INDEX = "main/binary-amd64/Packages.xz"
_ATTEMPTS = 3


class Archive:
    def __init__(self, home: Home, progress: Progress) -> None:
        self._home = home
        self._cache = home.folder("cache", "debian")
        self._progress = progress
        self.suites: list[tuple[str, str]] = []
        """The URL and the name of each that `index` has read."""

    def index(self) -> Index:
        """Of the first mirror that has Debian's own signed archive."""
        refusals: dict[str, ImageError] = {}
        with downloads.client() as client:
            for candidate in mirrors.candidates(self._home, self._progress):
                self._progress("Reading Debian's package index")
                try:
                    if candidate.main not in refusals:
                        return self._read(client, candidate)
                except ImageError as error:
                    refusals[candidate.main] = error
        if os.environ.get("ZEISH_DEBIAN_MIRROR"):
            raise refusals.popitem()[1]
        causes = "".join(f". {error.cause}" for error in refusals.values())
        cures = ["check the network"] * bool(refusals)
        cures += (
            []
            if apt.tool_default()
            else [f"{host_packages.cure([host_packages.DEBOOTSTRAP])} for its default"]
        )
        cures += ["set ZEISH_DEBIAN_MIRROR to one (the URL that holds dists/ and pool/)"]
        raise HostError(f"This host names no working Debian mirror{causes}", ", or ".join(cures))

    def _read(self, client: httpx.Client, candidate: mirrors.Candidate) -> Index:
        index, self.suites = Index(), []
        self._add(client, index, candidate.main, mirrors.SUITE)
        for url in candidate.security:
            try:
                self._add(client, index, url, f"{mirrors.SUITE}-security")
                break
            except ImageError:
                if url == candidate.security[-1]:
                    raise
        return index

    def _add(self, client: httpx.Client, index: Index, url: str, suite: str) -> None:
        with _explained(signed := f"{url}/dists/{suite}/InRelease"):
            release = _verified(client.get(signed).raise_for_status().content, signed)
        digest = next((e["sha256"] for e in release.get("SHA256", []) if e["name"] == _INDEX), None)
        # A signature alone would let a mirror pass off any other release, however old.
        if digest is None or release.get("Codename") != suite:
            raise ImageError(
                f"{without_login(url)} doesn't serve Debian {suite} for amd64",
                "set ZEISH_DEBIAN_MIRROR to a mirror that does",
            )
        file = self._fetch(client, f"{url}/dists/{suite}/{_INDEX}", digest)
        index.add(url, lzma.decompress(file.read_bytes()).decode())
        self.suites.append((url, suite))

    def download(self, packages: list[Package]) -> list[Path]:
        """The packages' files in the cache, in the same order."""
        files: list[Path] = []
        with downloads.client() as client, ThreadPoolExecutor(6) as pool:
            for file in pool.map(lambda package: self._fetch(client, package.url, package.sha256), packages):
                self._progress(f"Downloading Debian packages: {len(files) + 1}/{len(packages)}")
                files.append(file)
        return files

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


def _verified(signed: bytes, url: str) -> Release:
    """Debian signs with several keys, and one good signature is enough."""
    keyring = os.environ.get("ZEISH_DEBIAN_KEYRING") or str(KEYS)
    try:
        keys = pysequoia.Cert.split_file(keyring)
    except RuntimeError:
        raise HostError(f"{keyring} holds no OpenPGP keys", "correct ZEISH_DEBIAN_KEYRING") from None
    try:
        return Release(pysequoia.verify(signed, lambda signers: keys).bytes)
    except RuntimeError:
        raise ImageError(
            f"{without_login(url)} has no valid signature of Debian's",
            "set ZEISH_DEBIAN_MIRROR to another mirror, or ZEISH_DEBIAN_KEYRING to this one's own key",
        ) from None


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        # A status error's own text repeats the URL, login included.
        why = f"HTTP {error.response.status_code}" if isinstance(error, httpx.HTTPStatusError) else error
        raise ImageError(
            f"Can't download {without_login(url)} ({why})", "check the network, or set ZEISH_DEBIAN_MIRROR"
        ) from None


def _sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
