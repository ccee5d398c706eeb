"""Which context runs a language, and how a kernel that isn't ours gets one cell's variables.

Each language has one context of its own, whose id is the language's name. It comes into being at its first use.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from hashlib import sha256

from zeish_guest.wire import DEFAULT_CONTEXT
from zeish_kernel.api import operations as ops
from zeish_kernel.api.exceptions import InvalidArgumentException
from zeish_kernel.kernel.session import Session
from zeish_kernel.settings.traits import language_name

_BASH_CELL = "%%bash\n"


def context_id(language: str) -> str:
    fits = re.fullmatch(r"[0-9a-z]{1,31}", language) and language != DEFAULT_CONTEXT
    return language if fits else sha256(language.encode(errors="replace")).hexdigest()[:32]


async def require(session: Session, language: str) -> None:
    if language != "python" and language not in (there := await session.guest.languages()):
        raise InvalidArgumentException(
            f"No kernel here runs {language!r}",
            f"use {', '.join(there)} or a command. The image `interpreter` has javascript, typescript, r and bash",
        )


def _exists(session: Session, name: str) -> bool:
    return any(info.id == name for info in session.contexts.listing())


async def known(session: Session, name: str) -> str:
    """The same id. If it is that of a language's own context, that context now exists."""
    if not _exists(session, name):
        for language in await session.guest.languages():
            if context_id(language) == name and language != session.contexts.language_of(DEFAULT_CONTEXT):
                session.contexts.add_unstarted(name, language)
    return name


async def choose(session: Session, operation: ops.RunCode) -> tuple[str, str]:
    """The context for a cell, and the code to give it."""
    name, code = await known(session, operation.context_id or DEFAULT_CONTEXT), operation.code
    its_own = session.contexts.language_of(name)
    language = language_name(operation.language or its_own)
    if language == its_own:
        return name, code
    if not operation.context_id and _exists(session, await known(session, context_id(language))):
        return context_id(language), code
    if (language, its_own) == ("bash", "python"):
        return name, _BASH_CELL + code
    await require(session, language)
    raise InvalidArgumentException(f"That context runs {its_own}, not {language}", "give only one of the two")


def _javascript(envs: Mapping[str, str]) -> tuple[str, str]:
    before = f"{json.dumps(list(envs))}.map((name) => [name, process.env[name]])"
    return (
        f"globalThis.zeishEnvs = {before}; void Object.assign(process.env, {json.dumps(envs)})",
        "for (const [name, old] of zeishEnvs) old === undefined ? delete process.env[name] : (process.env[name] = old);"
        "void delete globalThis.zeishEnvs",
    )


def _r(envs: Mapping[str, str]) -> tuple[str, str]:
    def raw(text: str) -> str:
        return f"rawToChar(as.raw(c({','.join(map(str, text.encode(errors='replace')))})))"

    names = ", ".join(map(json.dumps, envs))
    pairs = ", ".join(f"`{name}` = {raw(value)}" for name, value in envs.items())
    return (
        f".zeish_envs <- Sys.getenv(c({names}), unset = NA, names = TRUE); Sys.setenv({pairs})",
        f"Sys.unsetenv(c({names})); .zeish_envs <- as.list(na.omit(.zeish_envs));"
        "if (length(.zeish_envs)) do.call(Sys.setenv, .zeish_envs); rm(.zeish_envs)",
    )


def _bash(envs: Mapping[str, str]) -> tuple[str, str]:
    def escaped(text: str) -> str:
        """The kernel types its code into a terminal, where some characters are keys."""
        return "".join(f"\\x{byte:02x}" for byte in text.encode(errors="replace"))

    names = " ".join(envs)
    pairs = " ".join(f"{name}=$'{escaped(value)}'" for name, value in envs.items())
    return (
        f"zeish_envs=$(declare -p {names} 2>/dev/null); export {pairs}",
        f'unset {names}; eval "$zeish_envs"; unset zeish_envs',
    )


_AROUND: dict[str, Callable[[Mapping[str, str]], tuple[str, str]]] = {
    "javascript": _javascript,
    "typescript": _javascript,
    "r": _r,
    "bash": _bash,
}


def around(language: str, envs: Mapping[str, str]) -> tuple[str, str] | None:
    """Code that sets these variables, and code that puts back what they hid. Python's kernel needs neither."""
    if not envs or language == "python":
        return None
    if language not in _AROUND:
        raise InvalidArgumentException(
            f"`envs` can't be set for one cell of {language}", "give them when you create the sandbox"
        )
    return _AROUND[language](envs)
