"""`zeish image`: build, list and remove images."""

import argparse
import dataclasses
import os
import time
from pathlib import Path

from zeish_kernel.base.home import Home
from zeish_kernel.cli import terminal
from zeish_kernel.cli.output import print_json, say
from zeish_kernel.errors import ImageError
from zeish_kernel.images import catalog


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    build = actions.add_parser("build", help="build an image, or build it again")
    build.add_argument("name", metavar="NAME", help="what the `image` setting will call it")
    base = build.add_mutually_exclusive_group()
    base.add_argument(
        "--from",
        dest="base",
        metavar="REF",
        help="one of your images, a registry's, an OCI layout or a saved image (default: default)",
    )
    base.add_argument(
        "--dockerfile",
        type=Path,
        metavar="FILE",
        help="start from this Dockerfile; its folder is the context",
    )
    build.add_argument(
        "--build-arg",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a value for the Dockerfile's ARG",
    )
    build.add_argument(
        "--target", metavar="STAGE", help="the Dockerfile's stage to build (default: the last)"
    )
    build.add_argument("--no-cache", action="store_true", help="run every step of the Dockerfile again")
    for option, metavar, text in (
        ("--apt", "PACKAGE", "Debian packages to install"),
        ("--pip", "SPEC", "Python packages to install"),
        ("--without", "PACKAGE", "packages for --from-env to leave out"),
    ):
        build.add_argument(option, nargs="+", action="extend", default=[], metavar=metavar, help=text)
    build.add_argument(
        "-r", "--requirement", action="append", default=[], type=Path, metavar="FILE", help="a pip file"
    )
    build.add_argument(
        "--run", dest="commands", action="append", default=[], metavar="CMD", help="a shell command, run last"
    )
    build.add_argument(
        "--from-env",
        nargs="?",
        const="",
        metavar="PYTHON",
        help="install the package versions of the active environment, or of this Python",
    )
    build.add_argument("--python", metavar="PATH", help="the image's Python (default: the first on its PATH)")

    actions.add_parser("ls", help="list images").add_argument(
        "--json", action="store_true", help="print JSON"
    )
    actions.add_parser("rm", help="remove images").add_argument(
        "names", nargs="+", metavar="NAME", help="the images"
    )


def run(args: argparse.Namespace) -> int:
    {"build": _build, "ls": _list, "rm": _remove}[args.action](Home(), args)
    return 0


def _build(home: Home, args: argparse.Namespace) -> None:
    from zeish_kernel.images.build import builder, recipes, requirements
    from zeish_kernel.images.dockerfile import reading

    if args.without and args.from_env is None:
        raise ImageError("--without only leaves packages out of --from-env", "add that, or drop it")
    base = args.base
    if args.dockerfile:
        base = reading.read(
            args.dockerfile, _build_arguments(args.build_arg), args.target, reuse=not args.no_cache
        )
    elif args.build_arg or args.target or args.no_cache:
        raise ImageError("--build-arg, --target and --no-cache are for a Dockerfile", "add --dockerfile FILE")
    # Options add to a built-in recipe, so that `build default --pip x` is the default image and x.
    start = recipes.Recipe(base) if base else recipes.BUILT_IN.get(args.name, recipes.Recipe("default"))
    recipe = dataclasses.replace(
        start,
        apt=(*start.apt, *args.apt),
        mirror=None if args.from_env is None else args.from_env or requirements.current_python(),
        without=tuple(args.without),
        pip=(*start.pip, *args.pip),
        requirements=tuple(args.requirement),
        run=(*start.run, *args.commands),
        python=args.python,
    )
    with terminal.progress() as progress:
        image = builder.build(home, args.name, recipe, progress)
    say(f"Built image {image.name} ({image.id[:12]}, {image.root.stat().st_size >> 20} MiB).")
    say(f"`zeish install --image {image.name}` adds its kernel to Jupyter.")


def _build_arguments(options: list[str]) -> dict[str, str]:
    """As with Docker, a bare name takes its value from the environment, if that has one."""
    pairs = (option.partition("=") for option in options)
    return {
        name: value if has else os.environ[name] for name, has, value in pairs if has or name in os.environ
    }


def _list(home: Home, args: argparse.Namespace) -> None:
    images = [(image, image.root.stat()) for image in catalog.listing(home)]
    if args.json:
        records = [
            {
                **dataclasses.asdict(image),
                "root": str(image.root),
                "bytes": file.st_size,
                "built": file.st_mtime,
            }
            for image, file in images
        ]
        print_json(records)
    elif not images:
        say(
            "There are no images yet. The first kernel builds `default`, as does `zeish image build default`."
        )
    else:
        width = max(len("NAME"), *(len(image.name) for image, _ in images))
        say(f"{'NAME':{width}}  {'ID':12}  {'SIZE':>9}  {'BUILT':16}  PYTHON")
        for image, file in images:
            built = time.strftime("%Y-%m-%d %H:%M", time.localtime(file.st_mtime))
            say(f"{image.name:{width}}  {image.id[:12]}  {file.st_size >> 20:5} MiB  {built}  {image.python}")


def _remove(home: Home, args: argparse.Namespace) -> None:
    for name in args.names:
        catalog.remove(home, name)
        say(f"Removed image {name}. `zeish gc` frees its space once no snapshot needs it.")
