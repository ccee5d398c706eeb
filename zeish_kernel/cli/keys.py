"""`zeish keys`."""

import argparse
import getpass
import json
import os
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

from zeish_kernel.base.home import Home
from zeish_kernel.base.sizes import format_size
from zeish_kernel.cli import serve, terminal
from zeish_kernel.cli.output import say, tell
from zeish_kernel.errors import SettingsError
from zeish_kernel.server import audit
from zeish_kernel.server.keys import DEFAULT_TENANT, KeyFile, Quota, Roster, folder_of

_QUOTAS = {
    "machines": (serve.positive, "N", "that it may run at once"),
    "memory": (serve.size, "SIZE", "of its machines together"),
    "storage": (serve.size, "SIZE", "of its snapshots, paused sandboxes, templates and volumes together"),
}


def _or_none(read: Callable[[str], int], text: str) -> int | None:
    return None if text == "none" else read(text)


def configure(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    add = commands.add_parser("add", help="print a new key for a tenant, which is made if it is new")
    change = commands.add_parser("set", help="change a tenant's quotas")
    ls = commands.add_parser("ls", help="list the tenants, with their keys' ids and their quotas")
    rm = commands.add_parser("rm", help="withdraw a tenant's keys. What it has stored stays")
    for command in (add, change, ls, rm):
        command.add_argument(
            "tenant", metavar="TENANT", type=serve.name, nargs="?" if command is ls else None
        )
        serve.add_name(command)
    for command in (add, change):
        for name, (read, shown, text) in _QUOTAS.items():
            command.add_argument(
                f"--{name}",
                type=partial(_or_none, read),
                default=argparse.SUPPRESS,
                metavar=shown,
                help=f"{text}, or `none` for the server's limit",
            )
    ls.add_argument("--json", action="store_true", help="print JSON")
    rm.add_argument("--key", metavar="ID", help="withdraw only this one")


def _require(roster: Roster, tenant: str) -> None:
    if tenant not in (*roster.tenants, DEFAULT_TENANT):
        raise SettingsError(
            f"This server has no tenant {tenant}", "`zeish keys ls` lists them, and --name chooses the server"
        )


def _list(roster: Roster, args: argparse.Namespace) -> None:
    if args.tenant:
        _require(roster, args.tenant)
    wanted = {name: quota for name, quota in sorted(roster.tenants.items()) if args.tenant in (None, name)}
    keys = {
        name: {key_id: key.created for key_id, key in roster.keys.items() if key.tenant == name}
        for name in wanted
    }
    if args.json:
        listed = [{"tenant": name, **asdict(quota), "keys": keys[name]} for name, quota in wanted.items()]
        return say(json.dumps(listed, default=str))
    rows = [
        [
            name,
            str(quota.machines or "-"),
            *(format_size(size) if size else "-" for size in (quota.memory, quota.storage)),
            ", ".join(f"{key_id} ({created:%Y-%m-%d})" for key_id, created in keys[name].items()) or "none",
        ]
        for name, quota in wanted.items()
    ]
    terminal.print_table(
        ["TENANT", "MACHINES", "MEMORY", "STORAGE", "KEYS"], rows, "There are no tenants yet."
    )


def _withdraw(roster: Roster, args: argparse.Namespace) -> list[str]:
    ids = [one for one, key in roster.keys.items() if key.tenant == args.tenant and args.key in (None, one)]
    if not ids:
        cure = "`zeish keys ls` lists their ids. ZEISH_API_KEY ends when the server starts without it"
        raise SettingsError(f"Tenant {args.tenant} has no such key", cure)
    roster.keys = {one: key for one, key in roster.keys.items() if one not in ids}
    return ids


def run(args: argparse.Namespace) -> int:
    if (home := Home()).folder().stat().st_uid != os.geteuid():
        raise SettingsError(
            f"{home.path} is another user's, whose server couldn't read what you would write there",
            "run this as that user",
        )
    file = KeyFile(folder := folder_of(home, args.name))
    if args.action == "ls":
        _list(file.read(), args)
        return 0
    quotas, secret = {name: value for name, value in vars(args).items() if name in _QUOTAS}, ""
    with file.changing() as roster:
        if args.action == "add":
            key_id, secret = roster.add_key(args.tenant)
            ids, done = [key_id], f"Key {key_id} is {args.tenant}'s. It is not shown again."
        elif args.action == "rm":
            _require(roster, args.tenant)
            ids = _withdraw(roster, args)
            done = f"Withdrew {', '.join(ids)}."
        else:
            _require(roster, args.tenant)
            ids, done = [], f"The quotas of {args.tenant} hold from its next request."
        roster.tenants[args.tenant] = Quota(**asdict(roster.tenants.get(args.tenant, Quota())) | quotas)
    audit.record(
        folder, args.tenant, user=getpass.getuser(), operation=f"keys {args.action}", ids=ids, **quotas
    )
    tell(done)
    if secret:
        say(secret)
    return 0
