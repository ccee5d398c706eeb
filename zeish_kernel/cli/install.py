"""`zeish install`: the kernelspec, and all that its first start would otherwise wait for."""

import argparse
import os
import re
import sys
from pathlib import Path

from zeish_kernel import kernelspec, settings
from zeish_kernel.cli import terminal
from zeish_kernel.cli.output import say
from zeish_kernel.errors import HostError, SettingsError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", help="the kernelspec's name (default: zeish, or zeish-IMAGE)")
    parser.add_argument("--display-name", help="what the launcher shows")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--prefix", help="install under this prefix, not for this user")
    where.add_argument(
        "--sys-prefix", dest="prefix", action="store_const", const=sys.prefix, help="in this environment"
    )
    parser.add_argument(
        "--from-snapshot", metavar="SNAPSHOT", help="start every kernel warm from this snapshot"
    )
    terminal.add_scope(parser)
    parser.add_argument(
        "--project",
        nargs="?",
        const="",
        metavar="FOLDER",
        help="build a project's environment from its own files",
    )
    parser.add_argument(
        "--no-build", action="store_true", help="write the kernelspec only, as for a remote server"
    )
    parser.add_argument(
        "--system-packages", action="store_true", help="install missing system packages unasked"
    )
    terminal.add_settings(parser)


def run(args: argparse.Namespace) -> int:
    config = terminal.given_settings(args)
    chosen = settings.load(Path.cwd(), arguments=config)
    if "secrets" in config and any(secret.is_given for secret in chosen.secrets):
        raise SettingsError(
            "A kernelspec would store the value in --secrets", "give NAME=HOST, and set the variable"
        )
    variant, language = args.from_snapshot or config.get("image", "default"), chosen.language
    if "language" in config:
        config["language"] = language
    if language != "python":
        config.setdefault("image", "interpreter" if chosen.image == "default" else chosen.image)
        config["language"], variant = language, args.from_snapshot or language
    if args.project is not None:
        variant = "default"
    variant = None if variant == "default" else variant
    name = args.name or ("zeish-" + re.sub(r"[^a-z0-9._-]", "-", variant.lower()) if variant else "zeish")
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9._-]*", name):
        raise SettingsError(
            f"{name!r} can't name a kernelspec", "use ASCII letters, digits, `_`, `.` and `-`"
        )
    if args.project is not None and (args.from_snapshot or args.no_build or _remote()):
        raise SettingsError(
            "--project builds an image on this host, so it goes with no server, --no-build or --from-snapshot",
            "drop those. For a server, make an image there with `zeish image build`, and set `image`",
        )
    if args.from_snapshot or not (args.no_build or _remote()):
        if sys.platform != "linux":
            raise HostError("Machines run only on Linux", "set ZEISH_API_URL to a server, or give --no-build")
        from zeish_kernel.cli import first_start

        config |= first_start.prepare(args, config, name.lower())
    if args.project is not None and not args.name and kernelspec.exists(name):
        return 0
    if args.project is not None:
        config.pop("image", None)  # the kernelspec serves other projects too
    display_name = args.display_name or _display_name(language, variant)
    folder = kernelspec.install(name, kernelspec.spec(display_name, config), prefix=args.prefix)
    say(f"Installed the kernel {display_name!r} in {folder}")
    return 0


def _display_name(language: str, variant: str | None) -> str:
    title = {"javascript": "JavaScript", "typescript": "TypeScript"}.get(language, language.capitalize())
    return f"{title} (zeish {'microVM' if variant in (None, language) else variant})"


def _remote() -> bool:
    return bool(os.environ.get("ZEISH_API_URL"))
