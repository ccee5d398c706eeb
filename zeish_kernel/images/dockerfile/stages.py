"""Carries out a Dockerfile's instructions.

Each step that changes files makes a layer. Its key is made of the layers before it and of all that it reads.
"""

import hashlib
import posixpath
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote

from e2b_dockerfile_utils import DockerfileHeredoc, PatternMatcher, chomp_heredoc_content, parse_heredoc
from e2b_dockerfile_utils import DockerfileInstruction as Instruction

from zeish_kernel.base.progress import Progress
from zeish_kernel.base.text import printable
from zeish_kernel.errors import ImageError
from zeish_kernel.images import accounts, step_cache
from zeish_kernel.images.build import runtime
from zeish_kernel.images.build.build_env import MOUNTED, BuildEnv, Mount
from zeish_kernel.images.dockerfile import context, download
from zeish_kernel.images.dockerfile.copying import Copy, changed_mode, unpacked
from zeish_kernel.images.dockerfile.reading import Dockerfile, Stage, flags, is_remote, mount_options
from zeish_kernel.images.oci.sources import Base
from zeish_kernel.images.programs import last_words
from zeish_kernel.images.step_cache import StepCache
from zeish_kernel.images.tree import Extent, Node, Tree
from zeish_kernel.indexes.host import HostIndexes

_SCRIPT = "/.zeish-script"


@dataclass
class Build:
    file: Dockerfile
    cache: StepCache
    indexes: HostIndexes
    load: Callable[[str], Base]
    open_env: Callable[[Tree], BuildEnv]
    progress: Progress
    _made: "dict[Stage | str, _State]" = field(default_factory=dict)

    @contextmanager
    def carried_out(self) -> Iterator[tuple[Base, BuildEnv | None]]:
        """The last stage, and where its steps ran if any did."""
        for stage in self.file.stages:
            with self.file.at(stage.start):
                start = self.state_of(stage.base)
            state = self._made[stage] = replace(
                start, tree=start.tree.part(path for path, _ in start.tree.walk())
            )
            with closing(_Runner(self, stage, state)) as runner:
                for step in stage.steps:
                    with self.file.at(step):
                        runner.take(step)
                if stage is self.file.stages[-1]:
                    python = state.python if state.python and state.tree.get(state.python) else None
                    base = Base(state.tree, state.env, state.workdir, state.user, python, state.key)
                    yield base, runner.build_env

    def state_of(self, origin: Stage | str) -> "_State":
        if isinstance(origin, str) and origin not in self._made:
            base = Base(Tree()) if origin == "scratch" else self.load(origin)
            env = runtime.ENV | base.env
            self._made[origin] = _State(
                base.tree, base.key, env, env, base.workdir, base.user, base.python, base.shell
            )
        return self._made[origin]


@dataclass
class _State:
    tree: Tree
    key: str
    """Stands for the files."""
    env: dict[str, str]
    variables: dict[str, str]
    """Those of ENV and of ARG."""
    workdir: str
    user: str
    python: str | None
    shell: tuple[str, ...]


class _Runner:
    def __init__(self, build: Build, stage: Stage, state: _State) -> None:
        self._build = build
        self._cache = build.cache
        self._stage = stage
        self._state = state
        self.build_env: BuildEnv | None = None
        """Opened by the first RUN that the cache lacks."""

    def close(self) -> None:
        if self.build_env:
            self.build_env.close()
        self.build_env = None

    def take(self, step: Instruction) -> None:
        state = self._state
        # A log shows a line in full only if what comes before its first colon is new.
        text = printable(" ".join(step.original.split())).replace(": ", ":")
        title = f"Line {step.start_line}, `{text[:60]}`"
        match step.name:
            case "ARG":
                state.variables = state.variables | self._build.file.declared(step, state.variables)
            case "ENV":
                values = dict(
                    zip(map(self._expand, step.args[::3]), map(self._expand, step.args[1::3]), strict=True)
                )
                if any(not name or "=" in name for name in values):
                    raise ImageError("A variable has no usable name", "write ENV NAME=VALUE")
                state.env, state.variables = state.env | values, state.variables | values
                if "PATH" in values:  # it may now lead to a virtual environment
                    state.python = None
            case "USER":
                state.user = self._expand(step.args[0])
            case "SHELL":
                state.shell = tuple(step.args)
            case "WORKDIR":
                state.workdir = self._absolute(self._expand(step.args[0]))
                self._make_workdir()
            case "COPY" | "ADD":
                self._build.progress(title)
                self._copy(step)
            case "RUN":
                self._run(step, title)

    def _expand(self, word: str) -> str:
        return self._build.file.expand(word, self._state.variables)

    def _flag(self, step: Instruction, name: str) -> str | None:
        return next(map(self._expand, reversed(flags(step, name))), None)

    def _absolute(self, path: str) -> str:
        return "/" + posixpath.normpath(posixpath.join("/", self._state.workdir, path)).lstrip("/")

    def _find(self, origin: str | None, source: str) -> list[tuple[str, Node]]:
        file = self._build.file
        if origin is None:
            return context.find_in_folder(file.context, source)
        return context.find(self._build.state_of(file.origin(self._stage, origin)).tree, source, repr(origin))

    def _text_file(self, text: str, mode: int) -> Node:
        size = (file := self._cache.draft()).write_bytes(text.encode(errors="surrogateescape"))
        return Node(stat.S_IFREG, mode, mtime=int(time.time()), content=Extent(file, 0, size))

    def _make_workdir(self) -> None:
        state = self._state
        if not ((there := state.tree.get(state.workdir)) and there.is_folder):
            user = accounts.find(state.tree, state.user)
            (copy := Copy(state.tree, (user.uid, user.gid))).make_folder(state.workdir)
            self._record(copy.written)

    def _copy(self, step: Instruction) -> None:
        copy = Copy(self._state.tree, chmod=self._flag(step, "chmod"))
        if chown := self._flag(step, "chown"):
            user = accounts.find(copy.tree, chown)
            copy.owner = user.uid, user.uid if chown.isdecimal() else user.gid
        try:
            copy.excluded = PatternMatcher(list(map(self._expand, flags(step, "exclude"))))
        except ValueError as error:
            raise ImageError(printable(str(error)), "correct --exclude") from None
        heredocs = iter(step.heredocs)
        sources = []
        for word in step.args[:-1]:
            if step.heredocs and parse_heredoc(word):
                text = _content(heredoc := next(heredocs))
                if heredoc.expand:
                    text = self._build.file.expand(text, self._state.variables, heredoc=True)
                sources.append((posixpath.basename(heredoc.name), self._text_file(text, 0o644)))
            else:
                sources += self._sources(step, self._expand(word))
        target = self._expand(step.args[-1])
        copy.place(sources, self._absolute(target) + "/" * (posixpath.basename(target) in ("", ".", "..")))
        self._record(copy.written)

    def _sources(self, step: Instruction, source: str) -> list[tuple[str, Node]]:
        build, checksum = self._build, self._flag(step, "checksum")
        if is_remote(step, source):
            name = posixpath.basename(unquote(source.partition("#")[0].partition("?")[0]))
            node = download.fetch(source, checksum, self._cache.draft(), build.indexes, build.progress)
            return [(name if name.strip(".") and name.isprintable() else "download", node)]
        if checksum:
            raise ImageError("--checksum is only for a URL", "take it out")
        found = self._find(next(reversed(flags(step, "from")), None), source)
        if step.name == "ADD":
            return [(name, unpacked(node, self._cache.draft())) for name, node in found]
        return found

    def _record(self, paths: list[str]) -> None:
        """Make a layer of what has been put into the tree."""
        if not paths:
            return
        state = self._state
        layer = state.tree.part(paths)
        if not (file := self._cache.find(key := step_cache.key(state.key, _digest(layer)))):
            layer = _frozen(layer, file := self._cache.draft())
            self._cache.keep(key := step_cache.key(state.key, _digest(layer)), file)
            if self.build_env:
                self.build_env.add(layer)
            state.tree.apply(file)
            self._advance(key, file)
        else:
            self._replay(key, file)

    def _replay(self, key: str, file: Path) -> None:
        self.close()
        try:
            self._state.tree.apply(file)
        except ImageError as error:
            raise ImageError("The step's layer in the cache is damaged", "build with --no-cache") from error
        self._advance(key, file)

    def _advance(self, key: str, file: Path) -> None:
        # A step may give other files when it runs again, and what followed the old ones must not follow those.
        self._state.key = step_cache.key(key, file.stat().st_mtime_ns)

    def _run(self, step: Instruction, title: str) -> None:
        state = self._state
        self._record(runtime.add_folders(state.tree))
        self._make_workdir()
        user = accounts.find(state.tree, state.user)
        argv, script = self._command(step)
        options = [
            {
                name: value if name == "from" else self._expand(value)
                for name, value in mount_options(flag).items()
            }
            for flag in flags(step, "mount")
        ]
        bound = [self._bound(each) for each in options if each["type"] == "bind"]

        def key() -> str:
            facts = argv, script, options, state.variables, state.workdir, state.user
            return step_cache.key(state.key, facts, list(map(_digest, bound)))

        if file := self._cache.find(key()):
            self._build.progress(f"{title} is cached")
            self._replay(key(), file)
            return
        self._build.progress(title)
        bound = [_frozen(tree, self._cache.draft()) for tree in bound]
        trees = iter(bound)
        mounts = [self._mount(each, next(trees) if each["type"] == "bind" else None) for each in options]
        lent = runtime.lent_files(state.tree, user) | ({_SCRIPT: (script, 0o755)} if script else {})
        build_env = self.build_env = self.build_env or self._build.open_env(state.tree)
        build_env.user, build_env.workdir = user, state.workdir or "/"
        build_env.set_env({"HOME": user.home, **state.variables})
        if any(mount.save_to for mount in mounts):
            del build_env.env["PIP_NO_CACHE_DIR"]
        with build_env.mounted(
            [*mounts, *(Mount(path, self._text_file(*each), True) for path, each in lent.items())]
        ):
            status, output = build_env.attempt(argv, title)
        for each, mount in zip(options, mounts, strict=True):
            if mount.save_to:
                self._cache.keep(self._cache_key(each), mount.save_to)
        if status:
            raise ImageError(
                f"RUN failed with status {status} ({last_words(output, 6)})", "correct the command"
            )
        build_env.commit(file := self._cache.draft())
        self._cache.keep(done := key(), file)
        self._advance(done, file)

    def _command(self, step: Instruction) -> tuple[list[str], str | None]:
        """The arguments, and the script that they name if there is one."""
        if step.json:
            return step.args, None
        (line,) = step.args
        if len(step.heredocs) == 1 and len(line.replace("<< ", "<<").split()) == 1 and parse_heredoc(line):
            text = _content(step.heredocs[0])
            return ([_SCRIPT], text) if text.startswith("#!") else ([*self._state.shell, text], None)
        return [
            *self._state.shell,
            "\n".join([line, *(each.content + each.name for each in step.heredocs)]),
        ], None

    def _bound(self, options: dict[str, str]) -> Tree:
        found = self._find(options.get("from"), options.get("source", "."))
        if len(found) != 1:
            raise ImageError("A mount's source must be one file or folder", "name it without wildcards")
        return Tree(Node(stat.S_IFDIR, children={MOUNTED: found[0][1]}))

    def _cache_key(self, options: dict[str, str]) -> str:
        name = options.get("id") or self._absolute(options["target"])
        return step_cache.key("mount", name, *map(options.get, ("uid", "gid", "mode")))

    def _mount(self, options: dict[str, str], bound: Tree | None) -> Mount:
        target = self._absolute(options["target"])
        writable = options.get("rw", "false" if bound else "true") == "true" and options.get("ro") != "true"
        if bound:
            return Mount(target, bound.root.children[MOUNTED], writable)
        if options["type"] == "tmpfs":
            return Mount(target, Node(stat.S_IFDIR, 0o1777), True)
        owner = accounts.find(self._state.tree, f"{options.get('uid', 0)}:{options.get('gid', 0)}")
        empty = Node(
            stat.S_IFDIR, changed_mode(Node(stat.S_IFDIR), options.get("mode", "755")), owner.uid, owner.gid
        )
        tree = Tree()
        if file := self._cache.find(self._cache_key(options)):
            tree.apply(file)
        kept = tree.root.children.get(MOUNTED)
        # A step in a VM could leave a link here, and bubblewrap would follow it on the host.
        return Mount(target, kept if kept and kept.is_folder else empty, writable, self._cache.draft())


def _content(heredoc: DockerfileHeredoc) -> str:
    return chomp_heredoc_content(heredoc.content) if heredoc.chomp else heredoc.content


def _frozen(tree: Tree, file: Path) -> Tree:
    """A copy whose contents are in `file`. A key is made of this, since the user may be editing the original."""
    with file.open("wb") as out:
        tree.write_tar(out)
    copy = Tree()
    copy.apply(file)
    return copy


def _digest(tree: Tree) -> str:
    """Of all but the times."""
    digest = hashlib.sha256()
    for path, node in tree.walk():
        size = node.content.size if node.content else 0
        digest.update(ascii((path, node.kind, node.mode, node.uid, node.gid, node.target, size)).encode())
        for chunk in node.content.chunks() if node.content else ():
            digest.update(chunk)
    return digest.hexdigest()
