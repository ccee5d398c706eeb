"""The `zeish` command. Each subcommand is a module with `configure` and `run`, imported only when used."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from zeish_kernel.base.version import VERSION
from zeish_kernel.cli.output import say, tell
from zeish_kernel.errors import ZeishError

COMMANDS = {
    "install": ("install", "install the kernelspec, and build its image and template"),
    "doctor": ("doctor", "say what works on this host, and the cure for what doesn't"),
    "run": ("run", "run a notebook or a script in a machine"),
    "ps": ("ps", "list running machines"),
    "shell": ("shell", "open a terminal in a machine"),
    "exec": ("exec_", "run one command in a machine"),
    "logs": ("logs", "show what a machine ran, was refused, and sent its secrets to"),
    "kill": ("kill", "end a sandbox, or shut a kernel down"),
    "changes": ("changes", "list, apply and discard the changes that are held in this project"),
    "image": ("image", "build, list and remove images"),
    "snapshots": ("snapshots", "list, move and remove snapshots, or take their files out"),
    "export": ("export", "write a snapshot to one archive"),
    "import": ("import_", "add an archive's snapshot to this store"),
    "du": ("du", "show what takes the space, by notebook and by kind"),
    "gc": ("gc", "free the space that nothing uses"),
    "check": ("check", "verify all that is stored, and repair it"),
    "serve": ("serve", "serve sandboxes and kernels over HTTP"),
    "keys": ("keys", "add, list and withdraw a server's keys, and set its tenants' quotas"),
    "mcp": ("mcp", "serve sandboxes to a model over MCP"),
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser("zeish", description="Jupyter kernels and sandboxes in microVMs.")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(metavar="COMMAND")
    command = None
    for name, (module, summary) in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if words[:1] == [name]:
            command = importlib.import_module(f"{__name__}.{module}")
            command.configure(subparser)
    args = parser.parse_args(words)
    if command is None:
        if not args.version:
            parser.print_help()
            return 2
        say(f"zeish-kernel {VERSION}")
        return 0
    try:
        return int(command.run(args))
    except ZeishError as error:
        tell(f"zeish: {error}")
    except OSError as error:
        subject = f" {error.filename}" if error.filename else ""
        tell(f"zeish: Can't use{subject or ' a file'} ({error.strerror or error}): check it and try again.")
    except KeyboardInterrupt:
        return 130
    return 1
