"""A Dockerfile's folder as a tree. Links are resolved inside a tree, so nothing outside the folder is reached."""

import fnmatch
import os
import posixpath
import re
import stat
from functools import cached_property
from pathlib import Path

from e2b_dockerfile_utils import PatternMatcher

from zeish_kernel.base.text import read_text
from zeish_kernel.errors import ImageError
from zeish_kernel.images import folders
from zeish_kernel.images.tree import Node, Tree

_WILDCARD = re.compile(r"[*?\[]")


def of(dockerfile: Path) -> Tree:
    lists = dockerfile.with_name(f"{dockerfile.name}.dockerignore"), dockerfile.with_name(".dockerignore")
    file = next(filter(Path.exists, lists), None)
    try:
        ignored = PatternMatcher(read_text(file).split("\n") if file else [])
    except (OSError, ValueError) as error:
        raise ImageError(f"Can't use {file} ({error})", "correct it, and save it as UTF-8") from None
    return Tree(_Folder(Node(stat.S_IFDIR), dockerfile.parent, "", ignored))


class _Folder(Node):
    """It is listed only when a step looks into it, as a Dockerfile may lie in a large folder and use little of it."""

    def __init__(self, entry: Node, top: Path, prefix: str, ignored: PatternMatcher) -> None:
        super().__init__(stat.S_IFDIR, entry.mode, mtime=entry.mtime)
        del self.children
        self._place = top, prefix, ignored

    @cached_property
    def children(self) -> dict[str, Node]:  # type: ignore[override]
        top, prefix, ignored = self._place
        found = {}
        for name in os.listdir(top / prefix):
            path = prefix + name
            if (is_ignored := ignored.matches(path)) and not ignored.may_match_under(path):
                continue
            node = folders.node_at(f"{top}/{path}", {})
            if node.is_folder:
                node = _Folder(node, top, f"{path}/", ignored)
            if node.kind in folders.KINDS and (not is_ignored or node.children):
                found[name] = node
        return found


def find(tree: Tree, source: str, where: str) -> list[tuple[str, Node]]:
    """The names and entries that a source matches, with links followed. Only a wildcard may match nothing."""
    paths = [""]
    for part in posixpath.normpath(f"/{source}").split("/"):
        if _WILDCARD.search(part):
            pattern = part.replace("[^", "[!")
            listed = ((path, folder.children) for path in paths if (folder := tree.get(path)))
            paths = [
                f"{path}/{name}"
                for path, names in listed
                for name in sorted(names)
                if fnmatch.fnmatchcase(name, pattern) or name == part
            ]
        else:
            paths = [f"{path}/{part}" for path in paths]
    found = [(posixpath.basename(path), node) for path in paths if (node := tree.get(path))]
    if not found and not _WILDCARD.search(source):
        raise ImageError(f"{source!r} is not in {where}", "correct the path")
    return found


def find_in_folder(context: Tree, source: str) -> list[tuple[str, Node]]:
    if posixpath.normpath(source).partition("/")[0] == "..":
        raise ImageError(
            f"{source!r} lies outside the Dockerfile's folder", "move the Dockerfile up, or copy that in"
        )
    try:
        return find(context, source, "the Dockerfile's folder")
    except ImageError as error:
        raise ImageError(
            error.cause,
            "check the path and .dockerignore. A link that leads out of the folder isn't followed",
        ) from None
