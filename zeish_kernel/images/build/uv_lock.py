"""Installs what a `uv.lock` lists."""

import re
from collections import Counter, defaultdict
from typing import Any

from packaging.utils import canonicalize_name

from zeish_kernel.errors import ImageError
from zeish_kernel.images.build.build_env import BuildEnv
from zeish_kernel.images.projects import LOCK
from zeish_kernel.indexes.host import pips_own

_PIN = re.compile(r"([\w.-]+)==([^\s;]+)")
_WEAK_HASH = re.compile(r"--hash=(?!sha(256|384|512):)\S+")  # pip refuses these
ExtraIndexes = dict[tuple[str, str], str]
"""By name and version, the index of each package that isn't from its author's main one."""


def extra_indexes(lock: dict[str, Any], pyproject: dict[str, Any], uv_toml: dict[str, Any]) -> ExtraIndexes:
    """The main one is pip's own, or else the commonest that the project doesn't declare as a further one."""
    try:
        uv = uv_toml or pyproject.get("tool", {}).get("uv", {})
        further = [each["url"] for each in uv.get("index", []) if not each.get("default")]
        declared = {url.rstrip("/") for url in (*further, *uv.get("extra-index-url", []))}
        found = {
            (str(canonicalize_name(each["name"])), str(each["version"])): url.rstrip("/")
            for each in lock.get("package", [])
            if (url := each["source"].get("registry"))
        }
    except (LookupError, TypeError, AttributeError):
        raise ImageError(f"{LOCK} or its indexes can't be read", "write it again with `uv lock`") from None
    main = [url for url, _ in Counter(url for url in found.values() if url not in declared).most_common(1)]
    main = [own] if (own := pips_own()[0].rstrip("/")) in found.values() else main
    return {package: url for package, url in found.items() if url not in main}


def pip_runs(build_env: BuildEnv, pip: list[str], extra: ExtraIndexes, scratch: str) -> list[list[str]]:
    """The lock names files on its author's main index. As versions alone, they come from the user's.

    A package of another index comes from that one alone, where no stranger's of its name can take its place.
    Those with hashes get a run of their own, as one hash makes pip demand all.
    """
    build_env.run(
        "Installing uv", [*pip, "--target", scratch, "uv"], "check pip's index with `pip config list`"
    )
    options = ["--frozen", "--no-config", "--no-emit-project", "--no-cache", "--quiet"]
    export = [f"{scratch}/bin/uv", "export", *options, "--output-file", listed := f"{scratch}/locked.txt"]
    build_env.run(f"Reading {LOCK}", export, "write it again with `uv lock`")
    groups: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for line in "\n".join(build_env.read(listed)).replace("\\\n", "").splitlines():
        pin, line = _PIN.match(line), _WEAK_HASH.sub("", line)
        url = extra.get((canonicalize_name(pin[1]), pin[2]), "") if pin else ""
        groups[url, "--hash=" in line].append(line)
    runs = []
    for number, ((url, _), lines) in enumerate(groups.items()):
        run = [*pip, "--no-deps", "-r", build_env.write(f"{scratch}/locked-{number}.txt", lines)]
        runs.append(only_from(build_env, url, run) if url else run)
    return runs


def only_from(build_env: BuildEnv, url: str, pip: list[str]) -> list[str]:
    """A run of pip that looks at one index, or folder, alone."""
    place = build_env.indexes.disguised(url)
    index = [f"--index-url={place}"] if "://" in url else ["--no-index"]
    return ["env", "PIP_EXTRA_INDEX_URL=", "PIP_FIND_LINKS=", *pip, *index, f"--find-links={place}"]
