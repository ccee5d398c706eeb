"""A build from start to end. Until its last moment the catalog is untouched, so a failure leaves nothing."""

import stat
import tempfile
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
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
from zeish_kernel.images.dockerfile.reading import Dockerfile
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
            image = _Build(home, name, plan, folder, progress, in_machine).carry_out()
        if name == "default":
            catalog.announce_older_default(home)  # there is nothing to announce any more
        return image
    except OSError as error:
        raise HostError(
            f"Building {f'image {name}' if name else 'the image'} failed ({error})",
            f"check that its inputs can be read, and that {home.path} has room",
        ) from error


@dataclass
class _Build:
    home: Home
    name: str | None
    plan: steps.Plan
    folder: Path
    progress: Progress
    in_machine: bool

    @cached_property
    def _indexes(self) -> host.HostIndexes:
        project = self.plan.recipe.project
        return host.read(project.channels.indexes() if project else ())

    def carry_out(self) -> Image:
        start = self.plan.recipe.base
        if start is None:
            debian = bootstrap.prepare(self.home, recipes.DEBIAN_PACKAGES, self.folder, self.progress)
            return self._finish(Base(debian.tree), debian=debian)
        if isinstance(start, str):
            return self._finish(self._load(sources.load, start))
        try:
            return self._from_dockerfile(start)
        finally:
            step_cache.trim(self.home)

    def _from_dockerfile(self, file: Dockerfile) -> Image:
        recipe, cache = self.plan.recipe, StepCache(self.home, self.folder, reuse=file.reuse)
        load = partial(self._load, sources.for_dockerfile)
        build = stages.Build(file, cache, self._indexes, load, self._open_env, self.progress)
        with build.carried_out() as (base, build_env):
            if recipe != Recipe(file, python=recipe.python):
                return self._finish(base, build_env)
            key = step_cache.key(
                VERSION, base.key, base.env, base.workdir, base.user, recipe.python or base.python
            )
            last = cache.find(key)
            image = last and catalog.point(self.home, self.name, last.read_text(errors="replace"))
            if not image:
                image = self._finish(base, build_env)
                # The same files may be in the catalog already, with other settings.
                if replace(catalog.by_id(self.home, image.id), name=image.name) == image:
                    (draft := cache.draft()).write_text(image.id)
                    cache.keep(key, draft)
            return image

    def _load(self, otherwise: Callable[[Home, str, Path, Progress], Base], reference: str) -> Base:
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        if reference not in catalog.BUILT_IN and not catalog.exists(self.home, reference):
            return otherwise(self.home, reference, folder, self.progress)
        image = ensure(self.home, reference, self.progress)
        self.progress(f"Unpacking image {reference}")
        return Base(
            squashfs.read(image.root, folder), image.env, image.workdir, image.user, image.python, image.id
        )

    def _open_env(self, tree: Tree) -> BuildEnv:
        return env_setup.open_one(
            self.home, tree, self._indexes, self.folder, self.progress, in_machine=self.in_machine
        )

    def _finish(
        self, base: Base, build_env: BuildEnv | None = None, debian: bootstrap.Bootstrap | None = None
    ) -> Image:
        """Run the recipe's steps on a base, and pack the result."""
        workdir = f"/{base.workdir.lstrip('/')}" if base.workdir else ""
        made = runtime.add_folders(base.tree)
        if base.tree.get(workdir) is None:
            made.append(base.tree.real(workdir))
            base.tree.put(made[-1], Node(stat.S_IFDIR))
        if build_env and made:
            build_env.add(base.tree.part(made))
        with closing(build_env or self._open_env(base.tree)) as build_env:
            build_env.user, build_env.workdir = accounts.ROOT, workdir or "/"
            build_env.image_env = runtime.ENV | base.env
            build_env.set_env(build_env.image_env | {"HOME": accounts.ROOT.home})
            if debian:
                debian.configure(build_env)
            wanted = self.plan.recipe.python or base.python
            python = steps.carry_out(self.home, build_env, self.plan, wanted, self.folder)
            self.progress("Packing the image")
            tree = build_env.finish()
        accounts.find(tree, base.user)
        packed = self.folder / "image.squashfs"
        squashfs.write(tree, packed)
        stopping.check()
        env = build_env.image_env
        return catalog.adopt(
            self.home, packed, python=python, env=env, workdir=workdir, user=base.user, name=self.name
        )
