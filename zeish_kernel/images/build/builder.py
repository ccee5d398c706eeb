"""A build from start to end. Until its last moment the catalog is untouched, so a failure leaves nothing."""

import stat
import threading
from contextlib import closing
from pathlib import Path

from zeish_kernel.base.home import Home
from zeish_kernel.base.locks import locked
from zeish_kernel.base.progress import Progress, quiet
from zeish_kernel.errors import HostError, ImageError
from zeish_kernel.images import catalog, squashfs, stopping
from zeish_kernel.images.build import env_setup, recipes, steps
from zeish_kernel.images.build.recipes import Recipe
from zeish_kernel.images.debian import bootstrap
from zeish_kernel.images.oci import sources
from zeish_kernel.images.oci.sources import Base
from zeish_kernel.images.records import Image
from zeish_kernel.images.scratch import scratch
from zeish_kernel.images.tree import Node
from zeish_kernel.indexes import host

_ENV = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "LANG": "C.UTF-8",
    # The machine is the user's own environment, so `%pip install` may change its system Python.
    "PIP_BREAK_SYSTEM_PACKAGES": "1",
    "PIP_ROOT_USER_ACTION": "ignore",
}


def ensure(home: Home, name: str, progress: Progress = quiet) -> Image:
    """Find an image. A built-in one that is missing is built first, once however many ask."""
    if catalog.is_unbuilt(home, name):
        lock = home.folder("images", "locks") / name
        with locked(lock, waiting=lambda: progress(f"Waiting for another process to build image {name}")):
            if catalog.is_unbuilt(home, name):
                return build(home, name, recipes.BUILT_IN[name], progress)
    return catalog.find(home, name)


def build(
    home: Home,
    name: str | None,
    recipe: Recipe,
    progress: Progress = quiet,
    *,
    in_machine: bool = False,
    stop: threading.Event | None = None,
) -> Image:
    """Build an image and point `name` at it. One with no name lasts while a snapshot uses it.

    With `in_machine` the image's code runs only in a VM. Setting `stop` soon ends the build with an error.
    """
    if name is not None:
        catalog.check_name(name)
    squashfs.packer()
    plan = steps.plan(recipe, progress)
    try:
        with stopping.by(stop), scratch(home) as folder:
            image = _build(home, name, plan, folder, progress, in_machine)
        if name == "default":
            catalog.announce_older_default(home)  # there is nothing to announce any more
        return image
    except OSError as error:
        raise HostError(
            f"Building {f'image {name}' if name else 'the image'} failed ({error})",
            f"check that its inputs can be read, and that {home.path} has room",
        ) from error


def _build(
    home: Home, name: str | None, plan: steps.Plan, folder: Path, progress: Progress, in_machine: bool
) -> Image:
    debian = None
    if plan.recipe.base is None:
        debian = bootstrap.prepare(home, recipes.DEBIAN_PACKAGES, folder, progress)
        base = Base(debian.tree)
    else:
        base = _load(home, plan.recipe.base, folder, progress)
    workdir = f"/{base.workdir.lstrip('/')}" if base.workdir else ""
    _prepare(base, workdir)
    indexes = host.read(plan.recipe.project.channels.indexes() if plan.recipe.project else ())
    with closing(
        env_setup.open_one(home, base.tree, _ENV | base.env, indexes, folder, progress, in_machine=in_machine)
    ) as build_env:
        build_env.workdir = workdir or "/"
        if debian:
            debian.configure(build_env)
        python = steps.carry_out(home, build_env, plan, plan.recipe.python or base.python, folder)
        progress("Packing the image")
        tree = build_env.finish()
    _check_user(base.user, tree.read("etc/passwd"))
    packed = folder / "image.squashfs"
    squashfs.write(tree, packed)
    stopping.check()
    return catalog.adopt(
        home, packed, python=python, env=build_env.image_env, workdir=workdir, user=base.user, name=name
    )


def _load(home: Home, reference: str, folder: Path, progress: Progress) -> Base:
    if reference not in catalog.BUILT_IN and not catalog.exists(home, reference):
        return sources.load(home, reference, folder, progress)
    image = ensure(home, reference, progress)
    progress(f"Unpacking image {reference}")
    return Base(squashfs.read(image.root, folder), image.env, image.workdir, image.user, image.python)


def _prepare(base: Base, workdir: str) -> None:
    """Add the folders that a container runtime would."""
    # Mount points are made anew: bubblewrap would follow a link here while it still sees the host.
    for name in ("dev", "proc", "sys"):
        base.tree.root.children[name] = Node(stat.S_IFDIR)
    for path, mode in (("tmp", 0o1777), ("root", 0o700), ("run", 0o755), ("etc", 0o755), (workdir, 0o755)):
        if base.tree.get(path) is None:
            base.tree.put(path, Node(stat.S_IFDIR, mode))


def _check_user(user: str, passwd: bytes | None) -> None:
    name = user.partition(":")[0]
    known = {line.partition(":")[0] for line in (passwd or b"").decode(errors="replace").splitlines()}
    if name not in {"", "root", *known} and not name.isdecimal():
        raise ImageError(
            f"The image's USER {name!r} is not in its /etc/passwd", "add it with --run 'useradd ...'"
        )
