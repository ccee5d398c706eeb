"""From an OCI layout or a `docker save` archive to one image's settings and layers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from zeish_kernel.errors import ImageError
from zeish_kernel.images.oci.files import Files, blob, check, named, parsed
from zeish_kernel.images.tree import Extent

_PLATFORM = "linux/amd64"
_TAG_KEYS = ("org.opencontainers.image.ref.name", "io.containerd.image.name")
_MAX_NESTING = 8

Json = dict[str, Any]


@dataclass(frozen=True)
class Layer:
    packed: Extent
    diff_id: str
    """The digest of the tar once it is decompressed."""


@dataclass(frozen=True)
class Manifest:
    layers: tuple[Layer, ...]
    env: dict[str, str]
    workdir: str
    user: str


def read(files: Files, tag: str | None) -> Manifest:
    try:
        if index := files("index.json"):
            return _from_layout(files, parsed(index), tag)
        if listing := files("manifest.json"):
            return _from_docker(files, parsed(listing), tag)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ImageError(
            f"The image's manifest is malformed ({error!r})", "fetch or save it again"
        ) from error
    raise ImageError(
        "That is no OCI layout or saved image, as it has no index.json or manifest.json",
        "make one with `docker save` (not `docker export`) or `skopeo copy`",
    )


def _from_layout(files: Files, index: Json, tag: str | None) -> Manifest:
    def tags(entry: Json) -> list[str]:
        return [entry["annotations"][key] for key in _TAG_KEYS if key in entry.get("annotations", {})]

    entries = _tagged([(tags(entry), entry) for entry in index["manifests"]], tag)
    found = list(_images(files, entries, 0))
    # Plain amd64 comes before its v2 and v3 variants, which a guest's CPU may not run.
    ours = [entry for entry in found if "platform" not in entry or _platform(entry["platform"]) == _PLATFORM]
    ours.sort(key=lambda entry: entry.get("platform", {}).get("variant", ""))
    if not ours:
        raise _wrong_platform({_platform(entry["platform"]) for entry in found})
    manifest = parsed(blob(files, ours[0]))
    for layer in manifest["layers"]:
        if not re.search(r"\.tar([.+](gzip|zstd))?$", layer["mediaType"]):
            raise ImageError(
                f"The image has a layer of type {layer['mediaType']!r}, which is no plain filesystem",
                "use a container image that isn't encrypted",
            )
    return _combine(
        parsed(blob(files, manifest["config"])), [blob(files, each) for each in manifest["layers"]]
    )


def _images(files: Files, entries: list[Json], depth: int) -> Iterator[Json]:
    """The descriptors of image manifests, through any nested indexes."""
    if depth > _MAX_NESTING:
        raise ValueError("its indexes nest too deeply")
    for entry in entries:
        if re.search(r"image\.index|manifest\.list", entry["mediaType"]):
            yield from _images(files, parsed(blob(files, entry))["manifests"], depth + 1)
        elif "manifest" in entry["mediaType"] and "artifactType" not in entry:
            yield entry


def _from_docker(files: Files, listing: list[Json], tag: str | None) -> Manifest:
    entry = _tagged([(each.get("RepoTags") or [], each) for each in listing], tag)[0]
    config = named(files, entry["Config"])
    if digest := re.search(r"[0-9a-f]{64}", entry["Config"]):
        check(config, f"sha256:{digest[0]}")
    return _combine(parsed(config), [named(files, name) for name in entry["Layers"]])


def _tagged(entries: list[tuple[list[str], Json]], tag: str | None) -> list[Json]:
    known = ", ".join(sorted({repr(name) for names, _ in entries for name in names})) or "none"
    if tag:
        # Tools record `1.0`, `app:1.0` or `registry/app:1.0`.
        endings = (f":{tag}", f"/{tag}")
        entries = [each for each in entries if any(name == tag or name.endswith(endings) for name in each[0])]
    if not entries:
        raise ImageError(f"It holds no image tagged {tag or 'at all'}", f"its tags are {known}")
    if (
        len({tuple(names) for names, _ in entries}) > 1
        and len({e.get("digest", id(e)) for _, e in entries}) > 1
    ):
        raise ImageError("It holds several images", f"choose one of {known} with `--from PATH:TAG`")
    return [entry for _, entry in entries]


def _combine(config: Json, packed: list[Extent]) -> Manifest:
    if _platform(config) != _PLATFORM:
        raise _wrong_platform({_platform(config)})
    settings = config.get("config") or {}
    if "\0" in "".join([*(settings.get("Env") or []), settings.get("WorkingDir") or ""]):
        raise ValueError("a setting holds a NUL")
    diff_ids = config["rootfs"].get("diff_ids") or []
    return Manifest(
        layers=tuple(Layer(each, str(diff_id)) for each, diff_id in zip(packed, diff_ids, strict=True)),
        env=dict(pair.split("=", 1) for pair in settings.get("Env") or [] if pair.find("=") > 0),
        workdir=str(settings.get("WorkingDir") or ""),
        user=str(settings.get("User") or ""),
    )


def _platform(fields: Json) -> str:
    return f"{fields.get('os')}/{fields.get('architecture')}"


def _wrong_platform(offered: set[str]) -> ImageError:
    names = ", ".join(map(repr, sorted(offered - {"unknown/unknown"}))) or "no platform"
    return ImageError(f"The image is for {names}, and a machine runs {_PLATFORM}", "use a build for that")
