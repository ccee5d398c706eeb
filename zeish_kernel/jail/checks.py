"""What `zeish doctor` says of the jail."""

from zeish_kernel.findings import Finding
from zeish_kernel.home import Home
from zeish_kernel.jail import support


def checks(home: Home) -> list[Finding]:
    if lack := support.trial().no_jail:
        return [Finding("jail", False, f"VMMs run without a jail, because {lack.cause}", lack.cure)]
    return [Finding("jail", True, "each VMM runs under bubblewrap and seccomp, and sees only its own files")]
