"""A template's lasting record, and the names that lead to its builds. It does no I/O."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from zeish_kernel.api.exceptions import InvalidArgumentException, NotFoundException
from zeish_kernel.images import catalog

DEFAULT_TAG = "default"
FORMAT = 1
_MOST_TAGS = 100
_PAST_BUILDS = 20
_MOST_CACHED = 200
_ID = r"[0-9a-f]{32}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_RESERVED = (*catalog.BUILT_IN, "tags", "aliases")


def now() -> datetime:
    return datetime.now(UTC)


@dataclass
class Build:
    id: str
    wanted_tags: list[str]
    cpu_count: int
    memory_mb: int
    disk_mb: int
    free_disk_mb: int = 0
    """What its steps must leave."""
    status: Literal["waiting", "building", "ready", "error"] = "waiting"
    created_at: datetime = field(default_factory=now)
    finished_at: datetime | None = None
    error: str = ""
    step: str = "base"
    """The one under way, or that failed: `base`, a number from 1, or `finalize`."""


@dataclass
class Tag:
    build: str
    since: datetime


@dataclass
class Template:
    """Only a build that has a tag has a snapshot."""

    name: str
    created_at: datetime = field(default_factory=now)
    builds: dict[str, Build] = field(default_factory=dict)
    """Oldest first."""
    build_count: int = 0
    tags: dict[str, Tag] = field(default_factory=dict)
    cached: list[str] = field(default_factory=list)
    """The steps and the uploads that its last builds used, which go with it."""
    format: int = FORMAT

    def tags_of(self, build_id: str) -> list[str]:
        return [name for name, tag in self.tags.items() if tag.build == build_id]

    def build(self, build_id: str) -> Build:
        if build_id not in self.builds:
            raise NotFoundException(f"Template {self.name} has no such build", "list its builds")
        return self.builds[build_id]

    def has_tag(self, tag: str) -> bool:
        """A build's id does for a tag."""
        return (tag or DEFAULT_TAG) in self.tags or bool(self.tags_of(tag))

    def tagged(self, tag: str) -> Build:
        if self.has_tag(tag := tag or DEFAULT_TAG):
            return self.builds[self.tags[tag].build if tag in self.tags else tag]
        cure = f"add one of :{', :'.join(list(self.tags)[-8:])}" if self.tags else "build it"
        raise NotFoundException(
            f"Template {self.name} has no finished build with the tag {tag[:130]!r}", cure
        )

    def is_kept(self, build: Build) -> bool:
        return build.status == "building" or bool(self.tags_of(build.id))

    def add(self, build: Build) -> None:
        self._check_room(build.wanted_tags)
        past = [old for old in self.builds.values() if not self.is_kept(old)]
        for old in past[:-_PAST_BUILDS]:
            del self.builds[old.id]
        self.builds[build.id] = build
        self.build_count += 1

    def end(self, build: Build, cached: list[str]) -> None:
        self.builds[self.build(build.id).id] = build
        self.cached = [*dict.fromkeys([*cached, *self.cached])][:_MOST_CACHED]
        if build.status == "ready":
            self.assign(build.id, build.wanted_tags, build.created_at)

    def assign(self, build_id: str, tags: list[str], since: datetime) -> None:
        """Whoever asked later keeps a tag, even if a slower build ends after that."""
        self._check_room(tags)
        for name in tags:
            if name not in self.tags or self.tags[name].since <= since:
                self.tags[name] = Tag(build_id, since)

    def _check_room(self, tags: list[str]) -> None:
        if len({*self.tags, *tags}) > _MOST_TAGS:
            raise InvalidArgumentException(f"A template has at most {_MOST_TAGS} tags", "remove some")


def split(text: str) -> tuple[str, str]:
    """The name and the tag, if any, in `NAME[:TAG]`. Their case doesn't count."""
    name, _, tag = text.strip().lower().partition(":")
    return name, tag


def check_name(name: str) -> None:
    if not re.fullmatch(r"[a-z0-9_-]{1,128}", name):
        raise InvalidArgumentException(
            f"{name[:130]!r} can't name a template", "use up to 128 letters, digits, `_` and `-`"
        )
    if name in _RESERVED or re.fullmatch(_ID, name):
        raise InvalidArgumentException(
            f"The name {name} is that of a built-in image, a route or an id", "choose another"
        )


def checked_tags(texts: list[str]) -> list[str]:
    tags = list(dict.fromkeys(text.strip().lower() for text in texts))
    for tag in tags:
        if not re.fullmatch(r"[a-z0-9_.-]{1,128}", tag) or ("-" in tag and re.fullmatch(_ID, tag)):
            raise InvalidArgumentException(
                f"{tag[:130]!r} can't be a tag",
                "use up to 128 letters, digits, `_`, `.` and `-`, and no UUID",
            )
    return tags
