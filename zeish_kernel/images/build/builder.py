"""A build from start to end. Until its last moment the catalog is untouched, so a failure leaves nothing."""

import stat
import tempfile
import threading
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from zeish_kernel.base.home import Home
from zeish_kernel.base.locks import locked
from zeish_kernel.base.progress import Progress, quiet
from zeish_kernel.base.version import VERSION
from zeish_kernel.errors import HostError
from zeish_kernel.images import accounts, catalog, squashfs, step_cache, stopping
from zeish_kernel.images.build import env_setup, recipes, runtime, steps
from zeish_kernel.images.build.build_env import BuildEnv
from zeish_kernel.images.build.recipes import Recipe
from zeish_kernel.images.debian import bootstrap
from zeish_kernel.images.dockerfile import stages
from zeish_kernel.images.oci import sources
from zeish_kernel.images.oci.sources import Base
from zeish_kernel.images.records import Image
from zeish_kernel.images.scratch import scratch
from zeish_kernel.images.step_cache import StepCache
from zeish_kernel.images.tree import Node, Tree
from zeish_kernel.indexes import host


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
    recipe = plan.recipe
    indexes = host.read(recipe.project.channels.indexes() if recipe.project else ())

    def open_env(tree: Tree) -> BuildEnv:
        return env_setup.open_one(home, tree, indexes, folder, progress, in_machine=in_machine)

    def finish(base: Base, debian: bootstrap.Bootstrap | None = None) -> Image:
        return _finish(home, name, plan, base, debian, open_env, folder, progress)

    if recipe.base is None:
        debian = bootstrap.prepare(home, recipes.DEBIAN_PACKAGES, folder, progress)
        return finish(Base(debian.tree), debian)
    if isinstance(recipe.base, str):
        return finish(_load(home, recipe.base, folder, progress))

    def load(reference: str) -> Base:
        # A path would reach beyond the context.
        return _load(
            home, reference if _is_ours(home, reference) else f"docker://{reference}", folder, progress
        )

    cache = StepCache(home, folder, reuse=recipe.base.reuse)
    try:
        base = stages.Build(recipe.base, cache, indexes, load, open_env, progress).carry_out()
        if recipe != Recipe(recipe.base, python=recipe.python):
            return finish(base)
        key = step_cache.key(
            VERSION, base.key, base.env, base.workdir, base.user, recipe.python or base.python
        )
        if (file := cache.find(key)) and (
            image := catalog.point(home, name, file.read_text(errors="replace"))
        ):
            return image
        image = finish(base)
        (file := cache.draft()).write_text(image.id)
        cache.keep(key, file)
        return image
    finally:
        step_cache.trim(home)


def _finish(
    home: Home,
    name: str | None,
    plan: steps.Plan,
    base: Base,
    debian: bootstrap.Bootstrap | None,
    open_env: Callable[[Tree], BuildEnv],
    folder: Path,
    progress: Progress,
) -> Image:
    """Run the recipe's steps on a base, and pack the result."""
    workdir = f"/{base.workdir.lstrip('/')}" if base.workdir else ""
    runtime.add_folders(base.tree)
    if base.tree.get(workdir) is None:
        base.tree.put(workdir, Node(stat.S_IFDIR))
    with closing(open_env(base.tree)) as build_env:
        build_env.workdir, build_env.image_env = workdir or "/", runtime.ENV | base.env
        build_env.set_env(build_env.image_env | {"HOME": accounts.ROOT.home})
        if debian:
            debian.configure(build_env)
        python = steps.carry_out(home, build_env, plan, plan.recipe.python or base.python, folder)
        progress("Packing the image")
        tree = build_env.finish()
    accounts.find(tree, base.user)
    packed = folder / "image.squashfs"
    squashfs.write(tree, packed)
    stopping.check()
    return catalog.adopt(
        home, packed, python=python, env=build_env.image_env, workdir=workdir, user=base.user, name=name
    )


def _is_ours(home: Home, reference: str) -> bool:
    return reference in catalog.BUILT_IN or catalog.exists(home, reference)


def _load(home: Home, reference: str, scratch_folder: Path, progress: Progress) -> Base:
    folder = Path(tempfile.mkdtemp(dir=scratch_folder))
    if not _is_ours(home, reference):
        return sources.load(home, reference, folder, progress)
    image = ensure(home, reference, progress)
    progress(f"Unpacking image {reference}")
    return Base(
        squashfs.read(image.root, folder), image.env, image.workdir, image.user, image.python, image.id
    )
