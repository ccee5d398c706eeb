"""The certificate authorities that this host trusts, a company's own included."""

import os
import re
import ssl
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from zeish_kernel.base.text import host_setting

VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
# A Python that brings its own OpenSSL, as conda's does, knows none of these.
_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


def files() -> list[Path]:
    """The system's bundles, and what OpenSSL and the usual variables name."""
    openssl = ssl.get_default_verify_paths()
    bundles = list(filter(None, (*_BUNDLES, openssl.cafile, *map(os.environ.get, VARIABLES))))
    folders = (os.environ.get(openssl.openssl_capath_env) or openssl.openssl_capath).split(":")
    # Where a folder has the system's bundle, that holds all of its other files.
    bundled = {os.path.realpath(os.path.dirname(bundle)) for bundle in _BUNDLES if os.path.exists(bundle)}
    folders = [folder for folder in folders if folder and os.path.realpath(folder) not in bundled]
    hashed = (file for folder in folders for file in sorted(Path(folder).glob("????????.[0-9]")))
    return list(dict.fromkeys((*map(Path, bundles), *hashed)))


def read(sources: Iterable[Path]) -> str:
    """Their certificates, and no key that shares a file with them."""
    found = (pem for file in sources for pem in _CERTIFICATE.findall(host_setting(file)))
    return "".join(f"{pem}\n" for pem in dict.fromkeys(found))


def with_public(certificates: str) -> str:
    """With Mozilla's list, for a host that has none."""
    import certifi

    return certificates + read([Path(certifi.where())])


@lru_cache(2)
def context(certificates: str) -> ssl.SSLContext:
    trust = ssl.create_default_context()
    for pem in _CERTIFICATE.findall(with_public(certificates)):
        with suppress(ssl.SSLError):  # one that is damaged
            trust.load_verify_locations(cadata=pem)
    return trust
