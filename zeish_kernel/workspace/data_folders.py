"""Answers a guest's reads of `data_folders` and of `.git`. Each path is a hostile guest's word."""

from __future__ import annotations

import asyncio
import errno
import io
import os
import stat
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import Any

from zeish_guest.workspace.tree import join, name_of, parent, within
from zeish_kernel.base.fields import Fields, field_of
from zeish_kernel.errors import SettingsError, ZeishError
from zeish_kernel.settings import roots
from zeish_kernel.workspace import beneath, rules
from zeish_kernel.workspace.git_folder import GitFolder
from zeish_kernel.workspace.parties import Guest, User

_SERVICE = "data.serve"
_LARGEST_READ = 1 << 20
_NO_FILES = ("/proc", "/sys", "/dev")
# By number, as the guest is Linux whatever this computer is.
_LINUX_ERRORS = {errno.ENOENT: 2, errno.ENOTDIR: 2, errno.ELOOP: 2, errno.EACCES: 13, errno.EPERM: 13}
_EIO = 5
_MOST_NOTED = 50_000


def _in_guest(folder: Path) -> str:
    """On Windows, `D:\\data` is `/D/data`."""
    return "/".join(["", *filter(None, [folder.drive.strip(":\\").replace("\\", "/")]), *folder.parts[1:]])


def _digest(answer: dict[str, Any], data: bytes) -> str:
    """A folder's time tells only of its listing, which has a digest of its own."""
    facts = "d" if answer.get("type") == "d" else answer
    return sha256(ascii((facts, sorted(data.split(b"\0")))).encode()).hexdigest()[:16]


def _is_concealed(name: str) -> bool:
    return name in (".", "..") or rules.is_private(name) or rules.is_never_copied(name)


class DataFolders:
    def __init__(self, user: User, enters: Callable[[Path], bool] = lambda path: True) -> None:
        """`enters` says whether a machine has what the host has at a path of the project."""
        self._user = user
        self.answered: dict[str, str] | None = None
        """For the cache: a digest of the first answer to each `stat` and `list`, by that word and the path."""
        self._problems: list[str] = []
        self._state = user.home.path.resolve()
        start = user.folder.resolve()
        found = {}
        for named in map(Path, user.settings.data_folders):
            real = named.resolve()
            if roots.is_broad(real) or any(map(real.is_relative_to, (*_NO_FILES, str(self._state)))):
                raise SettingsError(
                    f"`data_folders` lists {named}, a home or system folder",
                    "name a folder of data inside it",
                )
            if not real.is_dir():
                self._problems.append(
                    f"`data_folders` lists {named}, which is no folder: check that its disk is there."
                )
            elif start.is_relative_to(real) and user.settings.workspace != "none":
                self._problems.append(
                    f"`data_folders` lists {named}, which holds this notebook, so it is left out."
                )
            else:
                found[_in_guest(real)] = real
                if not self._is_in_workspace(named):  # a link there enters by itself
                    found[_in_guest(named)] = real
        self.mounts = {
            path: real
            for path, real in found.items()
            if not any(within(parent(path), other) for other in found)
        }
        """By the guest's path. A folder that the setting names through a link has both of its paths."""
        self.real = set(found.values())
        self._git: GitFolder | None = None
        if user.settings.has_git and user.settings.workspace != "none":
            self._add_git(roots.workspace_root(start, user.settings.workspace_root), enters)

    def _add_git(self, root: Path, enters: Callable[[Path], bool]) -> None:
        top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), None)
        if top and not roots.is_broad(top) and (top == root or roots.guest_root(root) == str(root)):
            try:
                self._git = GitFolder(top, enters)
                self.mounts[f"{roots.guest_root(top)}/.git"] = top / ".git"
            except (OSError, ValueError) as error:
                self._problems.append(f"This kernel has no git history: {error}.")

    def _is_in_workspace(self, path: Path) -> bool:
        settings = self._user.settings
        root = roots.workspace_root(self._user.folder.resolve(), settings.workspace_root)
        return settings.workspace != "none" and not roots.is_broad(root) and path.is_relative_to(root)

    def guest_path(self, real: Path) -> str | None:
        """Where a guest reads what lies at a resolved path of the host's, if it may."""
        for folder in self.real:
            if real.is_relative_to(folder) and self._is_shown(folder, real.relative_to(folder).parts):
                return _in_guest(real)
        return None

    def _is_shown(self, folder: Path, parts: tuple[str, ...]) -> bool:
        hidden = any(not part or _is_concealed(part) or rules.is_alias(part) for part in parts)
        return not hidden and not folder.joinpath(*parts).is_relative_to(self._state)

    def is_current(self) -> bool:
        """Whether the setting still finds these folders."""
        return DataFolders(self._user).mounts == self.mounts

    def attach(self, machine: Guest) -> None:
        while self._problems:
            self._user.notify(self._problems.pop(0))
        if self.mounts:
            machine.tasks.spawn(self._serve(machine))

    async def _serve(self, machine: Guest) -> None:
        try:
            with machine.open(_SERVICE, 1 << 16) as channel:
                await channel.send({})
                failed = field_of((await channel.receive()).data, "failed")
                for folder in self.mounts.keys() & failed:
                    self._user.notify(f"The guest has a file in the way of the data folder {folder}.")
                async for question, _ in channel:
                    answer, data = await asyncio.to_thread(self.answer, question)
                    self._note(question, answer, data)
                    await channel.send({"id": Fields(question).whole("id"), **answer}, data)
        except ZeishError as error:
            if not machine.died.done():
                self._user.notify(f"This machine can't read its data folders. {error}")

    def _note(self, question: dict[str, Any], answer: dict[str, Any], data: bytes) -> None:
        """A read follows a `stat`. Past the limit it notes an answer that no path gives."""
        if self.answered is not None and question.get("op") != "read":
            if len(self.answered) < _MOST_NOTED:
                self.answered.setdefault(
                    f"{question.get('op')} {question.get('path')}"[:5000], _digest(answer, data)
                )
            else:
                self.answered["stat one of its very many files"] = ""

    def first_changed(self, answered: dict[str, str]) -> str:
        """A path for which the answer would now be another."""
        for question, digest in answered.items():
            op, _, path = question.partition(" ")
            if _digest(*self.answer({"op": op, "path": path})) != digest:
                return path
        return ""

    def answer(self, question: dict[str, Any]) -> tuple[dict[str, Any], bytes]:
        fields = Fields(question)
        try:
            folder, path, git = self._locate(question.get("path"))
            made = git.content(path) if git else None
            if question.get("op") == "read":
                with beneath.read(folder, path) if made is None else io.BytesIO(made) as file:
                    file.seek(fields.whole("offset") or 0)
                    return {}, file.read(min(fields.whole("size") or 0, _LARGEST_READ))
            if question.get("op") == "list":
                return {}, self._listing(folder, path, git)
            status = beneath.status(folder, path) if path else folder.stat()
            if not status or not (facts := self._facts(folder / path, status)):
                raise FileNotFoundError(errno.ENOENT, path)
            return facts if made is None else {**facts, "size": len(made)}, b""
        except OSError as error:
            return {"errno": _LINUX_ERRORS.get(error.errno or 0, _EIO)}, b""
        except ValueError:  # a name that no file can have
            return {"errno": _LINUX_ERRORS[errno.ENOENT]}, b""

    def _locate(self, path: object) -> tuple[Path, str, GitFolder | None]:
        for mount, folder in self.mounts.items():
            if isinstance(path, str) and within(path, mount):
                inner, git = path[len(mount) + 1 :], None if folder in self.real else self._git
                parts = tuple(inner.split("/")) if inner else ()
                if not self._is_shown(folder, parts) or not (
                    start := git.folder_with(inner) if git else folder
                ):
                    raise FileNotFoundError(errno.ENOENT, inner)
                return start, inner, git
        raise PermissionError(errno.EACCES, "It is in no data folder")

    def _facts(self, path: Path, status: os.stat_result) -> dict[str, Any] | None:
        """None for what doesn't enter: a device, a socket, a pipe, or a link that leads elsewhere."""
        facts = {
            "size": status.st_size,
            "mtime": status.st_mtime_ns,
            "executable": bool(status.st_mode & stat.S_IXUSR),
        }
        if beneath.is_link(status):
            target = self.guest_path(Path(os.path.realpath(path)))
            return {**facts, "type": "l", "target": target} if target else None
        kind = "d" if stat.S_ISDIR(status.st_mode) else "f" if stat.S_ISREG(status.st_mode) else None
        return {**facts, "type": kind} if kind else None

    def _listing(self, folder: Path, path: str, git: GitFolder | None) -> bytes:
        def shows(inner: str) -> bool:
            return not _is_concealed(name_of(inner)) and (not git or git.folder_with(inner) == folder)

        names = []
        with beneath.Folder(folder, path) as opened:
            for name, entry in opened.entries().items():
                if not shows(join(path, name)):
                    continue
                if entry.is_file(follow_symlinks=False):
                    names.append(f"f{name}\0")
                    continue
                inner, status = folder / join(path, name), opened.status(name)
                if status and inner != self._state and (facts := self._facts(inner, status)):
                    names.append(f"{facts['type']}{name}\0")
        return "".join(names).encode(errors="surrogateescape")
