"""Where, on its own loopback, a guest finds the hosts of its secrets."""

from collections.abc import Iterable
from hashlib import sha256

from zeish_kernel.base.addresses import Endpoint
from zeish_kernel.settings.secrets import LOOPBACK, Secret, Site


def listener(site: Site) -> Endpoint:
    """Each name has an address of its own, which is the same in every machine."""
    if site.name in LOOPBACK:
        return "127.0.0.1", site.port
    digest = sha256(site.name.encode()).digest()
    return f"127.{64 + digest[0] % 64}.{digest[1]}.{digest[2] % 254 + 1}", site.port


def sites(secrets: Iterable[Secret]) -> list[Site]:
    return list(dict.fromkeys(site for secret in secrets for site in secret.sites))
