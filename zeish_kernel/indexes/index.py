"""One index, and its address as a guest may know it.

Nothing tells a token in a URL from a name. So a guest is shown only the folders that are plainly harmless, with a
placeholder for each other one. The depth stays, and relative links with it.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from urllib.parse import quote, unquote, urlsplit

from zeish_kernel.base.addresses import Endpoint, endpoint

PIP_OPTIONS = ("index-url", "extra-index-url", "find-links")
PACKAGE = re.compile(r"\.(whl|tar\.gz|tar\.bz2|tgz|zip|deb|conda)(\.metadata)?$")
_USUAL = ("", "simple", "pypi")
_WORDS = re.compile(r"([a-z]{1,12}([-_.][a-z]{1,12}){0,4})?")
_LINK = re.compile(r"""https?://[^\s"'<>#]+""")
# In text, a short word may be anything. In a link, to take one for a token costs only a detour.
_SHORTEST_TOKEN, _SHORTEST_IN_A_LINK = 12, 6
_STAND_IN, _MOST_STAND_INS = "stand-in", 100_000


@dataclass(frozen=True)
class Index:
    option: str
    """pip's name for its role, `apt`, `conda`, or `files` for a place that a tool goes to by default."""
    url: str = field(repr=False)
    """Without the login."""
    login: tuple[str, str] | None = field(default=None, repr=False)
    _stand_ins: dict[str, str] = field(default_factory=dict, repr=False, compare=False)

    @property
    def endpoint(self) -> Endpoint:
        return endpoint(self.url)

    @property
    def origin(self) -> str:
        return "{}://{}".format(*urlsplit(self.url)[:2])

    @cached_property
    def _folders(self) -> list[tuple[str, str]]:
        """Each part of the path, and what is shown for it."""
        parts = urlsplit(self.url).path.split("/")

        def is_shown(number: int, part: str) -> bool:
            if self.option in PIP_OPTIONS:
                return part in _USUAL or bool(PACKAGE.search(part))
            # An image records the others' addresses, so a name of plain words stays. conda's tokens follow a `t`.
            return bool(_WORDS.fullmatch(part)) and parts[number - 1] != "t"

        return [(part, part if not n or is_shown(n, part) else f"hidden-{n}") for n, part in enumerate(parts)]

    @property
    def path(self) -> str:
        """As it is shown."""
        return "/".join(shown for _, shown in self._folders)

    @property
    def is_disguised(self) -> bool:
        return self.url != self.origin + self.path

    @property
    def is_guarded(self) -> bool:
        """Whether only the host can fetch from it."""
        return bool(self.login) or self.is_disguised

    @property
    def recorded(self) -> str:
        """Its address in an image. One that is disguised leads nowhere but through the host."""
        return (f"http://{self.endpoint[0]}.invalid{self.path}" if self.is_disguised else self.url).rstrip(
            "/"
        )

    def _real_target(self, target: str) -> str | None:
        """What to ask the server for. The secrets are good for the index's folder, and for packages elsewhere there."""
        asked, _, query = target.partition("?")
        parts = asked.split("/")
        for number, (part, (real, shown)) in enumerate(zip(parts, self._folders, strict=False)):
            if part not in (real, shown):
                break
            parts[number] = real
        path, own = "/".join(parts), urlsplit(self.url)
        plain = unquote(path)
        if (
            not plain.startswith("/")
            or ".." in plain.split("/")
            or re.search(r"[\\;%\0]", plain)
            or "#" in target
        ):
            return None
        if not (f"{plain}/".startswith(f"{unquote(own.path).rstrip('/')}/") or PACKAGE.search(plain)):
            return None
        pairs = {pair.partition("=")[0]: pair for pair in f"{query}&{own.query}".split("&") if pair}
        return f"{path}?{'&'.join(pairs.values())}" if pairs else path

    @cached_property
    def _own_origin(self) -> str:
        """A pattern for each way to spell it."""
        host, port = self.endpoint
        return (
            rf"https?://\[?{re.escape(host)}\]?(?::{'(?:80|443))?' if port in (80, 443) else f'{port})'}(?=/)"
        )

    def _tokens(self, shortest: int) -> list[tuple[re.Pattern[str], str]]:
        """A pattern for each thing that may be one, and what is shown for it."""
        found = [
            (real, shown) for real, shown in self._folders if real != shown and not _WORDS.fullmatch(real)
        ]
        for pair in filter(None, urlsplit(self.url).query.split("&")):
            name, _, value = pair.partition("=")
            found += [(pair, f"{quote(name)}=hidden" if value else "hidden"), (value, "hidden")]
        spellings = [
            ({real, unquote(real), quote(unquote(real), safe="")}, shown)
            for real, shown in found
            if len(real) >= shortest
        ]
        before = r"(?:(?<![\w+.-])|(?<=%2F)|(?<=%3D))"
        return [
            (re.compile(rf"{before}(?:{'|'.join(map(re.escape, forms))})(?![\w+-])"), shown)
            for forms, shown in spellings
        ]

    def _with_placeholders(self, text: str, local: str) -> str:
        for depth in reversed(
            [number for number, (real, shown) in enumerate(self._folders) if real != shown]
        ):
            real, shown = ("/".join(parts) for parts in zip(*self._folders[: depth + 1], strict=True))
            text = re.sub(
                rf"({self._own_origin}|(?<![\w/.%-])){re.escape(real)}(?![\w.%+-])", rf"\g<1>{shown}", text
            )
        return re.sub(self._own_origin, local, text)

    def disguise(self, page: str, local: str) -> str:
        """A page or an address from the server, whose links then lead to the origin `local`."""
        in_links = self._tokens(_SHORTEST_IN_A_LINK)

        def link(found: re.Match[str]) -> str:
            shown = self._with_placeholders(found[0], local)
            has_token = any(pattern.search(shown) for pattern, _ in in_links)
            return local + self.stand_in(found[0].replace("&amp;", "&")) if has_token else found[0]

        page = page.replace("\\/", "/").replace("\\u0026", "&")  # as JSON may spell them
        page = self._with_placeholders(_LINK.sub(link, page) if in_links else page, local)
        for pattern, shown in self._tokens(_SHORTEST_TOKEN):
            page = pattern.sub(shown, page)
        return page

    def stand_in(self, url: str, name: str = "") -> str:
        """A local path for an address that the server gave, and that a guest may not see or couldn't ask for."""
        key = sha256(url.encode(errors="replace")).hexdigest()[:32]
        self._stand_ins[key] = url
        if len(self._stand_ins) > _MOST_STAND_INS:
            del self._stand_ins[next(iter(self._stand_ins))]
        name = name or urlsplit(url).path.rpartition("/")[2]
        return f"/{_STAND_IN}/{key}/{name if PACKAGE.search(name) else ''}"

    def real_url(self, target: str) -> str | None:
        """What to fetch for a guest's request, if anything."""
        if not target.startswith(f"/{_STAND_IN}/"):
            return (real := self._real_target(target)) and self.origin + real
        if not (url := self._stand_ins.get(target.split("/")[2])):
            return None
        parts = urlsplit(url)
        is_beside = target.endswith(".metadata") and not parts.path.endswith(".metadata")
        return parts._replace(path=parts.path + ".metadata" * is_beside).geturl()
