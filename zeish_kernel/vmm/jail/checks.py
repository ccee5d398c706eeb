"""What `zeish doctor` says of the jail."""

from zeish_kernel.base.findings import Finding
from zeish_kernel.base.home import Home
from zeish_kernel.vmm.jail import support


def checks(home: Home) -> list[Finding]:
    found = support.trial()
    if lack := found.no_jail:
        return [Finding("jail", False, f"VMMs run without a jail, because {lack.cause}", lack.cure)]
    detail = f"each VMM can open only its own files, under {found.jail}"
    if lack := found.no_proc:
        detail += f". As {lack.cause}, Firecracker's snapshots pause the guest for longer. {lack.cure}"
    return [Finding("jail", True, detail)]
