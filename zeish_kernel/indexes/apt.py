"""The apt repositories that this host names, and their logins."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from debian.deb822 import Deb822

from zeish_kernel.base.text import host_setting

FOLDER = Path("/etc/apt")
_PYTHON_APT = r"^BaseURI: (https?://\S+/debian)/?$"
TOOL_DEFAULTS = (
    # Ubuntu has one of these. python-apt 3 renamed the file.
    ("/usr/share/python-apt/templates/debian.info", _PYTHON_APT),
    ("/usr/share/python-apt/templates/Debian.info", _PYTHON_APT),
    ("/usr/sbin/debootstrap", r'^DEF_MIRROR="(https?://\S+)"'),
    ("/usr/bin/debootstrap", r'^DEF_MIRROR="(https?://\S+)"'),
    ("/usr/bin/mmdebstrap", r"""["'](https?://[\w.]+/debian)["']"""),
)
_ONE_LINE = re.compile(r"^\s*deb\s+(?:\[[^]]*\]\s+)?(\S+)\s+(\S+)[ \t]+([^#\n]*)", re.MULTILINE)
_LOGIN = re.compile(r"machine\s+(?:\w+://)?(\S+)\s+login\s+(\S+)\s+password\s+(\S+)")


class Source(NamedTuple):
    url: str
    suite: str
    components: str


def parse(text: str) -> Iterator[Source]:
    """A list of either format."""
    yield from map(Source._make, _ONE_LINE.findall(text))
    for stanza in Deb822.iter_paragraphs(text.splitlines(), use_apt_pkg=False):
        if "deb" in stanza.get("Types", "").split() and stanza.get("Enabled", "yes") != "no":
            for url in stanza.get("URIs", "").split():
                for suite in stanza.get("Suites", "").split():
                    yield Source(url, suite, stanza.get("Components", ""))


def sources() -> list[Source]:
    files = [FOLDER / "sources.list", *sorted(FOLDER.glob("sources.list.d/*"))]
    return [
        each for file in files if file.suffix in (".list", ".sources") for each in parse(host_setting(file))
    ]


def tool_default() -> str | None:
    """The Debian mirror that one of the host's tools would use."""
    matches = (re.search(pattern, host_setting(Path(file)), re.MULTILINE) for file, pattern in TOOL_DEFAULTS)
    return next((match[1] for match in matches if match), None)


def urls() -> list[str]:
    named = [os.environ.get(f"ZEISH_DEBIAN{kind}_MIRROR") for kind in ("", "_SECURITY")]
    return list(filter(None, [*(source.url for source in sources()), *named, tool_default()]))


def login(url: str) -> tuple[str, str] | None:
    parts = urlsplit(url)
    for file in (FOLDER / "auth.conf", *sorted(FOLDER.glob("auth.conf.d/*.conf"))):
        for place, user, password in _LOGIN.findall(re.sub(r"(?m)^\s*#.*", "", host_setting(file))):
            host, _, path = place.partition("/")
            if host in (parts.hostname, parts.netloc) and f"{parts.path}/".startswith(f"/{path}"):
                return user, password
    return None
