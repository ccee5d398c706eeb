"""The host's time zone, for a host that sets it by file and not by `TZ`."""

import re
from pathlib import Path
from typing import NamedTuple

LOCALTIME = Path("/etc/localtime")


class Zone(NamedTuple):
    tz: str
    """A value for `TZ`: its name, or its rule if the file is a copy and so has no name."""
    rule: str
    """In POSIX's form, which needs no tzdata but knows no history."""
    file: bytes


def of_host() -> Zone | None:
    """None for UTC, which every guest is on already."""
    try:
        data, place = LOCALTIME.read_bytes(), str(LOCALTIME.resolve())
    except OSError:
        return None
    # The rule is a zone file's last line (RFC 8536).
    if not (footer := re.search(rb"\n([!-~]+)\n\Z", data)) or footer[1] == b"UTC0":
        return None
    named, rule = re.search(r"/zoneinfo[^/]*/(?:posix/|right/)?(.+)", place), footer[1].decode()
    return Zone(named[1] if named else rule, rule, data)
