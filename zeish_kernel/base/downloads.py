"""An HTTP client that goes out as the host's other tools do."""

import httpx

from zeish_kernel.base import authorities
from zeish_kernel.errors import HostError


def client() -> httpx.Client:
    """It follows redirects and the proxy variables, SOCKS included."""
    trust = authorities.context(authorities.read(authorities.files()))
    try:
        return httpx.Client(verify=trust, follow_redirects=True, timeout=httpx.Timeout(60, connect=10))
    except (ValueError, httpx.InvalidURL):
        # The error's own text would show a login.
        raise HostError(
            "A proxy variable holds no http, https or socks5 URL",
            "correct https_proxy, http_proxy or all_proxy",
        ) from None
