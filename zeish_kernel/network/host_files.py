"""Where the host's pip, apt and TLS libraries keep their settings."""

import os
import sys
from pathlib import Path

APT = Path("/etc/apt")
BUNDLE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")


def pip() -> list[Path]:
    """In pip's own order, the strongest last."""
    if (chosen := os.environ.get("PIP_CONFIG_FILE")) == os.devnull:
        return []
    shared = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    files = [*(Path(folder, "pip/pip.conf") for folder in shared), Path("/etc/pip.conf")]
    if not (chosen and os.path.exists(chosen)):
        config = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
        files += [Path.home() / ".pip/pip.conf", Path(config, "pip/pip.conf")]
    return [*files, Path(sys.prefix, "pip.conf"), *([Path(chosen)] if chosen else [])]


def netrc() -> Path:
    return Path(os.environ.get("NETRC") or Path.home() / ".netrc")


def apt_logins() -> list[Path]:
    return [APT / "auth.conf", *sorted(APT.glob("auth.conf.d/*.conf"))]


def bundles() -> list[Path]:
    return [Path(path) for path in (*_BUNDLES, *map(os.environ.get, BUNDLE_VARIABLES)) if path]
