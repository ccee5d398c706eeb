"""What `zeish doctor` says of the jail."""

from zeish_kernel.base.findings import Finding
from zeish_kernel.base.home import Home
from zeish_kernel.vmm.jail import support


def checks(home: Home) -> list[Finding]:
    if lack := support.trial().no_jail:
        return [Finding("jail", False, f"VMMs run without a jail, because {lack.cause}", lack.cure)]
    return [Finding("jail", True, "each VMM runs under bubblewrap and seccomp, and sees only its own files")]
