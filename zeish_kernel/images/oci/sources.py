"""What `--from` names, other than one of our images, as a tree with its settings."""

import json
import os
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import Progress
from zeish_kernel.errors import ImageError
from zeish_kernel.images.oci import files, manifests, registry
from zeish_kernel.images.tree import Extent, Tree, decompress

_TRANSPORTS = ("oci:", "oci-archive:", "docker-archive:")
_ARCHIVES = (".tar", ".tgz", ".gz", ".zst", ".xz")


@dataclass(frozen=True)
class Base:
    tree: Tree
    env: dict[str, str] = field(default_factory=dict)
    workdir: str = ""
    user: str = ""
    python: str | None = None
    key: str = ""
    """Bases with the same key have the same files."""
    shell: tuple[str, ...] = ("/bin/sh", "-c")


def load(home: Home, reference: str, folder: Path, progress: Progress) -> Base:
    """The tree's bytes stay in `folder`."""
    if local := _local(reference):
        path, tag = local
        found = files.in_folder(path) if path.is_dir() else files.in_archive(path, folder)
        return _flatten(manifests.read(found, tag), folder, progress)
    blobs = home.folder("cache", "layers")
    repaired: set[Path] = set()
    while True:
        try:
            return _pull(reference, blobs, folder, progress)
        except files.DigestMismatch as error:
            # skopeo checks what it fetches, but trusts what the cache holds.
            if error.file in repaired or not error.file.is_relative_to(blobs.resolve()):
                raise
            repaired.add(error.file)
            error.file.unlink()
            shutil.rmtree(folder / "layout")


def for_dockerfile(home: Home, reference: str, folder: Path, progress: Progress) -> Base:
    """Only a registry's image, with what Docker's format holds beyond OCI's."""
    base = load(home, f"docker://{reference}", folder, progress)
    try:
        settings = json.loads(registry.config(reference)).get("config") or {}
        triggers, shell = settings.get("OnBuild"), tuple(settings.get("Shell") or base.shell)
        if "\0" in "".join(shell):
            raise ValueError("a setting holds a NUL")
    except (ValueError, TypeError, AttributeError) as error:
        raise ImageError(f"The image's manifest is malformed ({error!r})", "push it again") from error
    if triggers:
        raise ImageError(
            f"{reference} has ONBUILD steps, which are not supported",
            "write them out, on a base that has none",
        )
    return replace(base, shell=shell)


def _pull(reference: str, blobs: Path, folder: Path, progress: Progress) -> Base:
    registry.pull(reference.removeprefix("docker://"), folder / "layout", blobs, progress)
    return _flatten(manifests.read(files.in_folder(folder / "layout", blobs), None), folder, progress)


def _local(reference: str) -> tuple[Path, str | None] | None:
    """The path and the tag in `[TRANSPORT:]PATH[:TAG]`, or None for a registry's reference."""
    if reference.startswith("docker://"):
        return None
    rest = next(
        (reference.removeprefix(each) for each in _TRANSPORTS if reference.startswith(each)), reference
    )
    name, _, tag = (rest, "", "") if Path(os.path.expanduser(rest)).exists() else rest.partition(":")
    path = Path(os.path.expanduser(name))
    is_path = rest != reference or name.startswith(("/", ".", "~")) or name.endswith(_ARCHIVES)
    if is_path and not path.exists():
        raise ImageError(f"There is no {path}", "give the path of an OCI layout or a saved image")
    # A folder that happens to be called `ubuntu` doesn't hide the registry's image.
    return (path, tag or None) if is_path or path.is_file() or (path / "oci-layout").exists() else None


def _flatten(manifest: manifests.Manifest, folder: Path, progress: Progress) -> Base:
    tree = Tree()
    for number, layer in enumerate(manifest.layers, 1):
        progress(f"Unpacking layer {number}/{len(manifest.layers)}")
        packed, plain = folder / "packed", folder / f"layer-{number}.tar"
        with packed.open("w+b") as stream:
            stream.writelines(layer.packed.chunks())
            stream.seek(0)
            decompress(stream, plain)
        packed.unlink()
        files.check(Extent(plain, 0, plain.stat().st_size), layer.diff_id)
        tree.apply(plain)
    key = " ".join(layer.diff_id for layer in manifest.layers)
    return Base(tree, manifest.env, manifest.workdir, manifest.user, key=key)
