"""What this host lacks for a guest's network, and what `zeish doctor` says of it."""

from zeish_kernel.base.findings import Finding
from zeish_kernel.base.home import Home
from zeish_kernel.vmm.jail import support
from zeish_kernel.vmm.jail.support import Lack, Support

_PROGRAMS = {"nft": "nftables", "slirp4netns": "slirp4netns", "nsenter": "util-linux"}


def lack(host: Support) -> Lack | None:
    """Why a guest's packets can't be routed here, if they can't."""
    return host.no_tap or next(filter(None, (support.missing(*pair) for pair in _PROGRAMS.items())), None)


def only_proxy(cause: str) -> str:
    return f"only HTTP and HTTPS get out, through the host's proxy, because {cause}"


def checks(home: Home) -> list[Finding]:
    if found := lack(support.trial()):
        return [Finding("network", False, only_proxy(found.cause), found.cure)]
    return [Finding("network", True, "each machine has a tap, with nftables and slirp4netns behind it")]
