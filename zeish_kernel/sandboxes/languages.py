"""Which context runs a language, and how a kernel that isn't ours gets variables and random numbers.

Each language has one context of its own, whose id is the language's name. It comes into being at its first use.
"""

from __future__ import annotations

import json
import re
import secrets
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


def _set_in_javascript(envs: Mapping[str, str]) -> str:
    return f"void Object.assign(process.env, {json.dumps(envs)})"


def _javascript(envs: Mapping[str, str]) -> tuple[str, str]:
    before = f"{json.dumps(list(envs))}.map((name) => [name, process.env[name]])"
    return (
        f"globalThis.zeishEnvs = {before}; {_set_in_javascript(envs)}",
        "for (const [name, old] of zeishEnvs) old === undefined ? delete process.env[name] : (process.env[name] = old);"
        "void delete globalThis.zeishEnvs",
    )


def _set_in_r(envs: Mapping[str, str]) -> str:
    def raw(text: str) -> str:
        return f"rawToChar(as.raw(c({','.join(map(str, text.encode(errors='replace')))})))"

    return f"Sys.setenv({', '.join(f'`{name}` = {raw(value)}' for name, value in envs.items())})"


def _r(envs: Mapping[str, str]) -> tuple[str, str]:
    names = ", ".join(map(json.dumps, envs))
    return (
        f".zeish_envs <- Sys.getenv(c({names}), unset = NA, names = TRUE); {_set_in_r(envs)}",
        f"Sys.unsetenv(c({names})); .zeish_envs <- as.list(na.omit(.zeish_envs));"
        "if (length(.zeish_envs)) do.call(Sys.setenv, .zeish_envs); rm(.zeish_envs)",
    )


def _set_in_bash(envs: Mapping[str, str]) -> str:
    def escaped(text: str) -> str:
        """The kernel types its code into a terminal, where some characters are keys."""
        return "".join(f"\\x{byte:02x}" for byte in text.encode(errors="replace"))

    return "export " + " ".join(f"{name}=$'{escaped(value)}'" for name, value in envs.items())


def _bash(envs: Mapping[str, str]) -> tuple[str, str]:
    names = " ".join(envs)
    return (
        f"zeish_envs=$(declare -p {names} 2>/dev/null); {_set_in_bash(envs)}",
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


# Math.random takes no seed, so it is replaced by the generator sfc32, unless the user has put one in its place.
_RESEED_JAVASCRIPT = """
if ("isOurs" in Math.random || `${Math.random}`.includes("[native code]")) {
  let [a, b, c, d] = crypto.getRandomValues(new Int32Array(4));
  const next = () => {
    const sum = (a + b + d) | 0;
    a = b ^ (b >>> 9); b = (c + (c << 3)) | 0; c = (((c << 21) | (c >>> 11)) + sum) | 0; d = (d + 1) | 0;
    return sum >>> 0;
  };
  Math.random = Object.assign(() => ((next() >>> 5) * 2 ** 26 + (next() >>> 6)) / 2 ** 53, { isOurs: true });
}"""
# R keeps no record of `set.seed`, so that is traced from the first cell on.
_RESEED_R = """
if (is.null(getOption("zeish.seeded"))) {
  options(zeish.seeded = exists(".Random.seed", globalenv()))
  suppressMessages(trace("set.seed", quote(options(zeish.seeded = !is.null(seed))), print = FALSE, where = baseenv()))
} else if (!getOption("zeish.seeded")) { set.seed(SEED); options(zeish.seeded = FALSE) }"""
_GREETINGS: dict[str, tuple[Callable[[Mapping[str, str]], str], str]] = {
    "javascript": (_set_in_javascript, _RESEED_JAVASCRIPT),
    "typescript": (_set_in_javascript, _RESEED_JAVASCRIPT),
    "r": (_set_in_r, _RESEED_R),
    "bash": (_set_in_bash, "RANDOM=SEED"),
}


def greeting(language: str, envs: Mapping[str, str], *, reseed: bool) -> str:
    """Code that does for a kernel what a wake does for Python's. It is empty for a language that we don't know."""
    if language not in _GREETINGS:
        return ""
    set_variables, seeding = _GREETINGS[language]
    lines = [set_variables(envs)] * bool(envs) + [seeding.replace("SEED", str(secrets.randbits(31)))] * reseed
    return "".join(f"{line};\n" for line in lines)
