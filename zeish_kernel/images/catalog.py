"""The images in a home. A file is named by its digest and never changes; a name points at one."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from zeish_kernel.base.files import fsync
from zeish_kernel.base.home import Home
from zeish_kernel.base.locks import locked
from zeish_kernel.base.stamps import Stamps
from zeish_kernel.errors import ImageError
from zeish_kernel.images import stored
from zeish_kernel.images.records import Image

BUILT_IN = ("default", "desktop", "interpreter")
_DEFAULT_RECIPE = 2
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")
_ID = re.compile(r"[0-9a-f]{64}")


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise ImageError(
            f"{name!r} can't name an image",
            "use up to 64 letters, digits, `_`, `.` and `-`, and make an image from a registry's with "
            "`zeish image build NAME --from REF`",
        )


def exists(home: Home, name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and _name_file(home, name).exists()


def find(home: Home, name: str) -> Image:
    check_name(name)
    record = stored.load(_name_file(home, name))
    if record is None:
        known = ", ".join(sorted({*_names(home), *BUILT_IN} - {name}))
        raise ImageError(
            f"There is no image named {name!r}", f"run `zeish image build {name}`, or use one of {known}"
        )
    image = Image(name=name, root=_root_file(home, record["id"]), **record)
    if not image.root.exists():
        raise ImageError(
            f"The file of image {name!r} is gone", f"make it again with `zeish image build {name}`"
        )
    return image


def is_unbuilt(home: Home, name: str) -> bool:
    """Whether it is a built-in image that this home lacks."""
    return name in BUILT_IN and not _is_whole(home, name)


def announce_older_default(home: Home) -> bool:
    """True once, in a home whose default image is from an earlier recipe."""
    said = home.path / "images" / f"default-recipe-{_DEFAULT_RECIPE}"
    if said.exists() or not exists(home, "default"):
        return False
    said.touch()
    return True


def by_id(home: Home, id: str) -> Image:
    """An image by its digest, whether or not a name still points at it."""
    record = stored.load(_root_file(home, id).with_suffix(".json")) if _ID.fullmatch(id) else None
    if record is None or not _root_file(home, id).exists():
        raise ImageError(f"Image {id[:12]} is not in {home.path}", "import an archive that includes it")
    return Image(id=id, root=_root_file(home, id), **record)


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def is_intact(home: Home, id: str, link: Path | None = None) -> bool:
    """Whether an image's file, or a link to it, has the digest that names it. It is read if it may have changed."""
    return Stamps(home).verify(link or _root_file(home, id), id, lambda path: _digest(path) == id)


def verified(home: Home, id: str) -> Image:
    """Like `by_id`, for an image that is about to be used."""
    image = by_id(home, id)
    if not is_intact(home, id):
        raise ImageError(
            f"The file of image {image.name!r} ({image.root}) is damaged",
            "import an archive that includes it, or run `zeish check --repair` and build it again",
        )
    return image


def files(home: Home) -> dict[str, Path]:
    """Every image's file, by its id."""
    return {path.stem: path for path in sorted(home.folder("images", "files").glob("*.squashfs"))}


def listing(home: Home) -> list[Image]:
    """Every named image, by name."""
    return [find(home, name) for name in _names(home) if _is_whole(home, name)]


def remove(home: Home, name: str) -> None:
    """Drop a name. The file stays for the snapshots that use it, until `collect`."""
    check_name(name)
    try:
        _name_file(home, name).unlink()
    except FileNotFoundError:
        raise ImageError(f"There is no image named {name!r}", "`zeish image ls` lists them") from None


def adopt(
    home: Home,
    file: Path,
    *,
    python: str,
    env: Mapping[str, str],
    workdir: str,
    user: str,
    name: str | None = None,
) -> Image:
    """Move a squashfs file into the catalog. After a failure no name has moved."""
    import shutil

    if name is not None:
        check_name(name)
    with file.open("rb") as stream:
        if stream.read(4) != b"hsqs":
            raise ImageError(f"{file.name} is not a squashfs image", "build or export it again")
    id = _digest(file)
    root = _root_file(home, id)
    image = Image(name or id[:12], id, root, python, dict(env), workdir, user)
    settings = {"python": python, "env": image.env, "workdir": workdir, "user": user}
    with locked(home.folder("images") / "lock"):
        if is_intact(home, id):
            file.unlink()
        else:
            draft = root.with_suffix(".draft")
            shutil.move(file, draft)
            draft.chmod(0o400)
            fsync(draft)
            draft.replace(root)
            Stamps(home).put(root, id)
        # The first record stands, so that an import can't change how existing snapshots run.
        if not root.with_suffix(".json").exists():
            stored.save(root.with_suffix(".json"), {"name": image.name, **settings})
        if name is not None:
            stored.save(_name_file(home, name), {"id": id, **settings})
    return image


def point(home: Home, name: str | None, id: str) -> Image | None:
    """Move a name to an image, if that is still here and whole."""
    with locked(home.folder("images") / "lock"):
        settings = stored.load(_root_file(home, id).with_suffix(".json")) if _ID.fullmatch(id) else None
        if settings is None or not is_intact(home, id):
            return None
        if name is None:
            return by_id(home, id)
        del settings["name"]
        stored.save(_name_file(home, name), {"id": id, **settings})
        return find(home, name)


def collect(home: Home, keep: set[str]) -> int:
    """Delete the images that have no name and whose id is not in `keep`. Returns the bytes freed."""
    from zeish_kernel.images.scratch import sweep

    sweep(home)
    freed = 0
    with locked(home.folder("images") / "lock"):
        records = (stored.load(_name_file(home, name)) for name in _names(home))
        wanted = keep | {record["id"] for record in records if record}
        for path in home.folder("images", "files").iterdir():
            if path.stem not in wanted:
                freed += path.stat().st_size
                path.unlink()
    return freed


def _is_whole(home: Home, name: str) -> bool:
    record = stored.load(_name_file(home, name))
    return record is not None and _root_file(home, record["id"]).exists()


def _names(home: Home) -> list[str]:
    return sorted(path.stem for path in home.folder("images", "names").glob("*.json"))


def _name_file(home: Home, name: str) -> Path:
    return home.folder("images", "names") / f"{name}.json"


def _root_file(home: Home, id: str) -> Path:
    return home.folder("images", "files") / f"{id}.squashfs"
