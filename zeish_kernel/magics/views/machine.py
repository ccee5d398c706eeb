"""What `%vm` and `%secrets` show."""

from html import escape

from zeish_kernel.base.fields import Fields
from zeish_kernel.base.sizes import format_size
from zeish_kernel.kernel.session import Session
from zeish_kernel.machine import choice
from zeish_kernel.machine.home_usage import HomeUsage
from zeish_kernel.magics.views import markup
from zeish_kernel.magics.views.markup import Bundle
from zeish_kernel.runtime import Runtime


def bundle(session: Session, usage: Fields, home: HomeUsage) -> Bundle:
    machine = session.machine
    platform, hardware = machine.platform, machine.platform.hardware
    rows = [
        ("VMM", choice.describe(platform.vmm)),
        ("Isolation", f"The machine has {machine.driver.isolation}."),
        ("Jail", machine.launcher.support.jail),
        ("Image", f"{platform.image_name} ({platform.image[:12]}), on Linux {platform.linux}"),
        ("CPUs", str(hardware.vcpus)),
        (
            "Memory",
            f"{format_size(usage.whole('memory_used') or 0)} in use of {format_size(hardware.memory)}",
        ),
        ("Disk", f"{format_size(usage.whole('disk_used') or 0)} in use of {format_size(hardware.disk)}"),
        ("Network", machine.network.describe()),
        *([("Refused", refused)] if (refused := machine.network.refusals()) else []),
        ("Workspace", session.workspace.describe()),
        ("Autosnapshot", session.autosnapshots.mode),
        ("Sleep", markup.one_line(session.sleep.describe(), 300)),
        (
            "Host's disk",
            f"{format_size(home.total)} in all. Automatic snapshots and caches take {format_size(home.limited)} "
            f"of their {format_size(home.limit)}",
        ),
    ]
    cells = [[markup.span(name, markup.MUTED), escape(value)] for name, value in rows]
    return {"text/plain": markup.text_table(rows), "text/html": markup.html_table((), cells)}


def secrets(runtime: Runtime) -> Bundle:
    def used(name: str) -> str:
        places = [use.split()[-1] for use in runtime.secret_uses if use.split()[0] == name]
        return ", ".join(places[-5:]) or "nowhere yet"

    heads = ("Secret", "Hosts", "Sent to")
    rows = [(one.name, ", ".join(map(str, one.sites)), used(one.name)) for one in runtime.settings.secrets]
    if not rows:
        return {
            "text/plain": 'There is none. In your own zeish.toml, write secrets = { NAME = ["its.host"] }.'
        }
    cells = [list(map(escape, row)) for row in rows]
    return {"text/plain": markup.text_table([heads, *rows]), "text/html": markup.html_table(heads, cells)}
