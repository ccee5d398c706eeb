"""Tells an SVG figure from one that a browser would run."""

from __future__ import annotations

import re
from typing import BinaryIO
from xml.parsers import expat

_SVG = "http://www.w3.org/2000/svg"
_METADATA = (
    "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "http://creativecommons.org/",
    "http://purl.org/dc/",
)
_DRAWING = re.compile(
    "svg|g|a|defs|symbol|use|title|desc|metadata|style|path|rect|circle|ellipse|line|polyline|polygon|image"
    "|text|tspan|textPath|clipPath|mask|marker|pattern|linearGradient|radialGradient|stop|filter|fe[A-Z]\\w+"
)
_WITHIN = re.compile(r"#|data:image/(png|jpeg|gif|webp)[;,]")


class _Active(Exception):
    pass


def _refuse(*what: object) -> None:
    raise _Active


def _check(tag: str, attributes: dict[str, str]) -> None:
    space, _, name = tag.rpartition(" ")
    if not (space.startswith(_METADATA) or (space == _SVG and _DRAWING.fullmatch(name))):
        raise _Active
    for key, value in attributes.items():
        key = key.rpartition(" ")[2].lower()
        if key.startswith("on") or key == "base" or (key == "href" and not _WITHIN.match(value)):
            raise _Active


def _check_doctype(name: str, system: str | None, public: str | None, has_own_declarations: bool) -> None:
    if has_own_declarations:
        raise _Active


def is_inert(file: BinaryIO) -> bool:
    """Whether it only draws: no script, handler, embedded page, or link to another file."""
    parser = expat.ParserCreate(namespace_separator=" ")
    parser.StartElementHandler = _check
    parser.StartDoctypeDeclHandler = _check_doctype
    parser.ProcessingInstructionHandler = _refuse
    try:
        parser.ParseFile(file)
    except (_Active, expat.ExpatError, ValueError, LookupError):
        return False
    return True
