"""Reads a Dockerfile, and refuses what can't be honoured before any work is done."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from e2b_dockerfile_utils import DockerfileInstruction as Instruction
from e2b_dockerfile_utils import ShellLex, parse_dockerfile_ast, parse_heredoc

from zeish_kernel.base.text import encodable, printable, read_text
from zeish_kernel.errors import ImageError, ZeishError
from zeish_kernel.images.dockerfile import context
from zeish_kernel.images.tree import Tree

_IGNORED = ("CMD", "ENTRYPOINT", "EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER", "STOPSIGNAL", "VOLUME")
_URL = re.compile(r"https?://")
_PLATFORM = "linux/amd64"
_PREDEFINED = {
    f"{side}{name}": value
    for side in ("BUILD", "TARGET")
    for name, value in (("PLATFORM", _PLATFORM), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", ""))
}
_FLAGS = {
    "FROM": ("platform",),
    "RUN": ("mount",),
    "COPY": ("from", "chown", "chmod", "exclude", "link"),
    "ADD": ("chown", "chmod", "exclude", "link", "checksum"),
}
_AS_WITHOUT = ("--network=default", "--security=sandbox")
_MOUNT_KEYS = {
    "bind": ("target", "source", "from", "rw", "ro"),
    "cache": ("target", "id", "sharing", "mode", "uid", "gid", "rw", "ro"),
    "tmpfs": ("target", "size"),
}
_MOUNT_ALIASES = {
    "dst": "target",
    "destination": "target",
    "src": "source",
    "readwrite": "rw",
    "readonly": "ro",
}
_OTHER_SYNTAX = re.compile(r"#\s*syntax\s*=\s*(?!\s|(docker\.io/)?docker/dockerfile\b)(\S+)", re.IGNORECASE)
_GIT = re.compile(r"git@|git://|ssh://|https?://.*\.git(#.*)?$")
_LARGEST = 1 << 20


@dataclass(eq=False)
class Stage:
    start: Instruction
    base: "Stage | str"
    """An earlier stage, or an image's reference."""
    earlier: "dict[str, Stage]"
    """The stages before it, by name and by number."""
    steps: list[Instruction] = field(default_factory=list)


@dataclass
class Dockerfile:
    path: Path
    escape: str
    context: Tree
    given: Mapping[str, str]
    """The values of --build-arg."""
    reuse: bool
    """Whether steps may come from the cache."""
    arguments: dict[str, str]
    """Those before the first FROM."""
    stages: list[Stage] = field(default_factory=list)
    """The last is the image, and it needs the others."""

    def expand(self, word: str, variables: Mapping[str, str], *, heredoc: bool = False) -> str:
        lexer = ShellLex(
            "\\" if heredoc else self.escape, skip_process_quotes=heredoc, env=variables, skip_unset_env=False
        )
        try:
            return lexer.process_word(word)
        except ValueError as error:
            raise ImageError(printable(str(error))[-200:], "correct it") from None

    def declared(self, step: Instruction, variables: Mapping[str, str]) -> dict[str, str]:
        """The values that an ARG sets."""
        values: dict[str, str] = {}
        for name, has_default, default in (word.partition("=") for word in step.args):
            if name in self.given:
                values[name] = self.given[name]
            elif has_default:
                values[name] = self.expand(default, {**variables, **values})
            elif name in self.arguments:
                values[name] = self.arguments[name]
        return values

    def origin(self, stage: Stage, name: str) -> Stage | str:
        """What a `from` names."""
        name = self.expand(name, self.arguments)
        if name.lower() in stage.earlier:
            return stage.earlier[name.lower()]
        if not name or name.isdecimal():
            raise ImageError(
                f"{name!r} is no earlier stage or image", "name one, and give each ARG in it a value"
            )
        return name

    @contextmanager
    def at(self, step: Instruction) -> Iterator[None]:
        """Errors within name the line."""
        try:
            yield
        except ZeishError as error:
            raise ImageError(
                f"{self.path.name}, line {step.start_line}: {error.cause}", error.cure
            ) from error


def read(
    path: Path, given: Mapping[str, str], target: str | None = None, *, reuse: bool = True
) -> Dockerfile:
    try:
        text = read_text(path, _LARGEST)
        if "\0" in text:
            raise ValueError("it holds a NUL")
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise ImageError(f"Can't read {path} ({why})", "name a Dockerfile, saved as UTF-8") from None
    try:
        parsed = parse_dockerfile_ast(text)
    except ValueError as error:
        why = printable(str(error).removeprefix("Dockerfile parse error on "))[:200]
        cure = "end it with a line that holds its word and no space" if "heredoc" in why else "correct it"
        raise ImageError(f"{path.name}, {why}", cure) from None
    for number, line in enumerate(text.split("\n", 3)[:3], 1):
        if other := _OTHER_SYNTAX.match(line):
            raise ImageError(f"{path.name}, line {number}: {_unsupported(f'syntax={other[2]}')}")

    file = Dockerfile(path, parsed.escape_token, context.of(path.absolute()), given, reuse, dict(_PREDEFINED))
    stages = _stages(file, parsed.instructions)
    if not stages:
        raise ImageError(f"{path.name} has no FROM", "begin it with one, such as `FROM default`")
    declared = {
        word.partition("=")[0] for step in parsed.instructions if step.name == "ARG" for word in step.args
    }
    if unknown := sorted(given.keys() - declared):
        raise ImageError(f"{path.name} has no ARG {unknown[0]!r}", "declare it, or drop that --build-arg")
    last = stages.get(target.lower()) if target else [*stages.values()][-1]
    if last is None:
        raise ImageError(f"{path.name} has no stage {target!r}", "give --target a name that follows AS")
    needed = {last}
    for stage in reversed(dict.fromkeys(stages.values())):
        if stage in needed:
            file.stages.insert(0, stage)
            origins = [stage.base]
            for step in (stage.start, *stage.steps):
                with file.at(step):
                    origins += [file.origin(stage, name) for name in _check(file, step)]
            needed.update(origin for origin in origins if isinstance(origin, Stage))
    return file


def flags(step: Instruction, name: str) -> list[str]:
    return [flag.partition("=")[2] for flag in step.flags if flag.partition("=")[0] == f"--{name}"]


def mount_options(flag: str) -> dict[str, str]:
    pairs = (option.partition("=") for option in flag.split(","))
    options = {
        _MOUNT_ALIASES.get(key.lower(), key.lower()): value if has else "true" for key, has, value in pairs
    }
    return {"type": "bind", **options}


def _stages(file: Dockerfile, steps: list[Instruction]) -> dict[str, Stage]:
    stages: dict[str, Stage] = {}
    stage, count = None, 0
    for step in steps:
        with file.at(step):
            if step.name == "FROM":
                words = step.args
                if len(words) != 1 and (len(words) != 3 or words[1].upper() != "AS"):
                    raise ImageError("FROM is malformed", "write `FROM IMAGE` or `FROM IMAGE AS NAME`")
                stage = Stage(step, "", dict(stages))
                stage.base = file.origin(stage, words[0])
                for name in (str(count), *map(str.lower, words[2:])):
                    if stages.setdefault(name, stage) is not stage:
                        raise ImageError(f"An earlier stage is called {name!r} too", "rename one")
                count += 1
            elif stage:
                stage.steps.append(step)
            elif step.name == "ARG":
                file.arguments.update(file.declared(step, file.arguments))
            else:
                raise ImageError(f"{step.name} comes before any FROM", "move it down")
    return stages


def _check(file: Dockerfile, step: Instruction) -> list[str]:
    """Returns the stages and images that it takes files from."""
    if step.name in _IGNORED:
        return []
    if step.name == "ONBUILD":
        raise _unsupported("ONBUILD")
    for flag in step.flags:
        if flag[2:].partition("=")[0] not in _FLAGS.get(step.name, ()) and flag not in _AS_WITHOUT:
            raise _unsupported(f"{step.name} {flag}")
    if len(step.args) < (2 if step.name in ("COPY", "ADD") else 1):
        raise ImageError(f"{step.name} lacks an argument", "complete it")
    if step.name == "SHELL" and not step.json:
        raise ImageError("SHELL takes a JSON list", 'write it as SHELL ["/bin/bash", "-c"]')
    if step.json and any("\0" in word or encodable(word) != word for word in step.args):
        raise ImageError(f"{step.name} holds a character that no program can be given", "correct it")
    for platform in flags(step, "platform"):
        if (platform := file.expand(platform, file.arguments)) not in (
            _PLATFORM,
            "linux/x86_64",
            "amd64",
            "linux",
            "",
        ):
            raise ImageError(
                f"FROM --platform={printable(platform)} is not supported", f"a machine runs {_PLATFORM}"
            )
    origins, sources = flags(step, "from"), []
    if step.name in ("COPY", "ADD") and not origins:
        sources = [word for word in step.args[:-1] if not parse_heredoc(word)]
    for options in map(mount_options, flags(step, "mount")):
        kind = options.pop("type")
        if kind not in _MOUNT_KEYS:
            raise _unsupported(f"RUN --mount=type={kind}")
        if unknown := [key for key in options if key not in _MOUNT_KEYS[kind]]:
            raise _unsupported(f"RUN --mount=type={kind},{unknown[0]}")
        if not options.get("target"):
            raise ImageError("The mount has no target", "add target=PATH")
        if "from" in options:
            origins.append(options["from"])
        elif "source" in options:
            sources.append(options["source"])
    for source in sources:
        if is_remote(step, source) or "$" in source:
            continue
        context.find_in_folder(file.context, file.expand(source, {}))
    return origins


def is_remote(step: Instruction, source: str) -> bool:
    if step.name == "ADD" and _GIT.match(source):
        raise ImageError("ADD of a git repository is not supported", "use `RUN git clone`")
    return step.name == "ADD" and bool(_URL.match(source))


def _unsupported(what: str) -> ImageError:
    return ImageError(
        f"{printable(what)[:100]} is not supported",
        "take it out, or build with Docker and give the result to --from",
    )
