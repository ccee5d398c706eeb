"""A sandbox's output, cut to what a model can use."""

from __future__ import annotations

import base64
import binascii
import json
import re

from mcp.types import ImageContent, TextContent

from zeish_kernel.api.records import Execution, Result

MAX_TEXT = 16_000
MAX_IMAGES = 6
MAX_IMAGE_BYTES = 3 << 20
_SIGNATURES = {b"\x89PNG\r\n\x1a\n": "image/png", b"\xff\xd8\xff": "image/jpeg"}
Content = TextContent | ImageContent


def cut(text: str, most: int = MAX_TEXT) -> str:
    """Its start and its end, where a command's purpose and its failure show."""
    if len(text) <= most:
        return text
    note = f"\n[... {len(text) - most} characters cut: write them to a file, and read that in parts ...]\n"
    return text[: most // 2] + note + text[-(most // 2) :]


def text(words: str) -> TextContent:
    return TextContent(type="text", text=words)


def sections(**parts: str) -> str:
    """Each gets a share of the room, so that a flood of output can't hide the error."""
    filled = {name: part for name, part in parts.items() if part}
    return "\n".join(
        f"[{name}]\n{cut(part, MAX_TEXT // len(filled)).rstrip()}" for name, part in filled.items()
    )


def media_type(data: bytes) -> str | None:
    return next((media for start, media in _SIGNATURES.items() if data.startswith(start)), None)


def image(data: bytes) -> Content:
    if not (media := media_type(data)):
        return text("[An image is left out, as it is neither PNG nor JPEG.]")
    if len(data) > MAX_IMAGE_BYTES:
        return text(f"[An image of over {MAX_IMAGE_BYTES >> 20} MiB is left out: make it smaller.]")
    return ImageContent(type="image", data=base64.b64encode(data).decode(), mime_type=media)


def _decoded(encoded: str) -> bytes:
    try:
        return base64.b64decode(encoded)
    except (binascii.Error, ValueError):
        return b""


def _readable(result: Result) -> str:
    """Its richest form that is text. HTML counts only if the plain form is a bare `<object>`: a table's is shorter."""
    if result.json is not None:
        return json.dumps(result.json, ensure_ascii=False)
    plain = "" if re.fullmatch(r"<[^\n]*>", result.text or "") else result.text
    return result.markdown or plain or result.html or result.latex or result.text or repr(result)


def of_execution(run: Execution, files: str, timeout: str = "") -> list[Content]:
    """`timeout` says why the cell didn't end by itself."""
    pictures = [encoded for result in run.results if (encoded := result.png or result.jpeg)]
    shown = [_readable(result) for result in run.results if not (result.png or result.jpeg)]
    words = sections(
        stdout="".join(run.logs.stdout),
        stderr="".join(run.logs.stderr),
        result="\n".join(shown),
        error=(run.error.traceback or f"{run.error.name}: {run.error.value}") if run.error else "",
        timeout=timeout,
        files=files,
    )
    content = [image(_decoded(encoded)) for encoded in pictures[:MAX_IMAGES]]
    if len(pictures) > MAX_IMAGES:
        content.append(text(f"[{len(pictures) - MAX_IMAGES} more images are left out.]"))
    return [text(words or "[no output]"), *content] if words or not content else content
