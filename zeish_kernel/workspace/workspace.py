"""One session's workspace, across the machines that it runs on."""

from __future__ import annotations

import asyncio
import contextlib
import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zeish_guest.workspace.tree import ancestors, join, name_of
from zeish_kernel.base.tasks import log
from zeish_kernel.errors import GuestError, HostError, RequestRefused
from zeish_kernel.settings.sources import user_file
from zeish_kernel.workspace.layout import BRANCH, Layout
from zeish_kernel.workspace.parties import Guest, Say, User

if TYPE_CHECKING:
    from zeish_kernel.workspace.data_folders import DataFolders
    from zeish_kernel.workspace.file_sync import FileSync
    from zeish_kernel.workspace.host_tree import HostTree
    from zeish_kernel.workspace.input_watch import InputWatch


class Workspace:
    """With `workspace=none` and no data folders it does nothing, and imports nothing that would."""

    def __init__(self, user: User, *, branch: tuple[str, str] | None = None, is_fork: bool = False) -> None:
        """A notebook's clone has that one's name and its own as its `branch`. A fork's files stay in its machine."""
        self._user, self._branch, self._is_fork = user, branch, is_fork
        self.start_rewinds = True
        """Whether a start from its own snapshot takes back what it wrote after that."""
        self.owner = ""
        """Whose writes an undo takes back. Set it before the first machine."""
        self._sync: FileSync | None = None

    def _find_layout(self) -> Layout | None:
        user = self._user
        if user.settings.workspace == "none":
            return None
        layout = Layout.of(user.folder, user.notebook, user.settings.workspace_root)
        return layout.for_branch(*self._branch) if self._branch else layout

    _layout = cached_property(_find_layout)

    @cached_property
    def _data(self) -> DataFolders | None:
        if not self._user.settings.data_folders and not (self._layout and self._user.settings.has_git):
            return None
        from zeish_kernel.workspace.data_folders import DataFolders

        return DataFolders(self._user, self._enters)

    def _enters(self, path: Path) -> bool:
        """Whether a machine has what the host has there, if anything."""
        if not (host := self.host) or not path.is_relative_to(root := host.project.layout.root):
            return False
        inner = path.relative_to(root).as_posix()
        return not any(map(host.project.is_withheld, (inner, *ancestors(inner))))

    def check(self) -> bool:
        """Whether its root is still where it was first found. Raises if the settings name none that can be used."""
        return (not self._data or self._data.is_current()) and self._layout == self._find_layout()

    @property
    def in_use(self) -> bool:
        return self._layout is not None

    @property
    def root(self) -> str:
        return str(self.host.project.layout.root) if self.host else ""

    @property
    def host(self) -> HostTree | None:
        return self._sync.host if self._sync else None

    @property
    def is_moving_files(self) -> bool:
        return bool(self._sync and self._sync.lock.locked())

    def wake_args(self, reason: str) -> dict[str, Any]:
        """What to add to the guest's `wake` call."""
        layout = self._layout
        args: dict[str, Any] = {"workspace": True} if layout else {}
        if self._data:
            args["data_folders"] = list(self._data.mounts)
        if reason == "new":
            args["cwd"] = join(layout.guest_root, layout.folder) if layout else "/home/user"
        return args

    async def attach(self, machine: Guest, reason: str) -> None:
        """A machine has woken: the kernel's own, or a clone. From then on its files move by themselves too.

        `reason` is `new`, `clone` or `recover`, or else says what the host takes back of this notebook's later writes:
        `restore` all, `resume` those of that machine's own shutdown, and `wake` none. A sandbox's `start` from
        a snapshot is a `restore` if that is its own, and else a `wake`.
        """
        if self._data:
            self._data.attach(machine)
        if self._layout:
            from zeish_kernel.workspace.file_sync import FileSync
            from zeish_kernel.workspace.host_tree import HostTree

            owner = BRANCH + self._layout.out if self._branch else self.owner
            self._sync = self._sync or FileSync(HostTree(self._user, self._layout, owner), self._user.notify)
            reason = "wake" if reason == "start" and not self.start_rewinds else reason
            await self._sync.attach(machine, "clone" if self._is_fork else reason)

    async def catch_up(self, machine: Guest, say: Say | None = None, *, both_ways: bool = False) -> None:
        """Before a cell, a command or a file call: the host's edits arrive. `say` is a cell's.

        Within a cell, `both_ways` comes before a copy of the machine, so that this has no changes but its own.
        """
        if self._sync:
            self._sync.say = say or self._sync.say
            self._sync.of(machine)[1].cell_began()
            try:
                await self._sync.sync(machine, say or log.debug, if_host_has_news=not both_ways)
            except (GuestError, HostError) as error:  # the cell may be what frees the guest's disk
                self._sync.say(f"The workspace is out of date. {error}")

    async def sync(self, machine: Guest, say: Say | None = None, *, no_files: bool = False) -> bool:
        """After one, or after a restore: the machine's changes leave. Returns whether all have.

        With `no_files` the guest has said already that there are none.
        """
        if not self._sync:
            return True
        rounds, lazy_files = self._sync.of(machine)
        lazy_files.reconsider()
        try:
            return no_files or await self._sync.sync(machine, say or log.debug)
        finally:
            lazy_files.cell_ended()
            rounds.outbound.tell_of_held()

    @cached_property
    def _inputs(self) -> InputWatch:
        from zeish_kernel.workspace.input_watch import InputWatch

        notebook, layout = self._user.notebook, self._layout
        path = join(layout.folder, notebook.name) if layout and notebook else ""
        return InputWatch(self.host, self._data, path)

    async def begin_inputs(self) -> None:
        """Ahead of a step's `catch_up`."""
        await self._inputs.begin()

    async def gather_inputs(self, machine: Guest, lookups: dict[str, Any]) -> dict[str, Any]:
        """What that step has rested on so far, given the guest's `lookups`."""
        return await self._inputs.gather(
            lookups, self._sync.of(machine)[0].peer.waiting if self._sync else set()
        )

    async def judge_inputs(self, steps: list[dict[str, Any]]) -> list[str]:
        """For each of a run's steps: why another run can't go on from just after it, if it can't."""
        return await self._inputs.verdicts(steps)

    async def explain(self, text: str) -> str:
        """What to add to an error that comes from a file being kept out, if this is one."""
        if not (host := self.host):
            return ""
        root, settings = host.project.layout.root, self._user.settings
        is_of_git = "not a git repository" in text.casefold() and not settings.has_git
        if is_of_git and any((folder / ".git").exists() for folder in (root, *root.parents)):
            return (
                f"Git's history stays outside this kernel: set `git = true` in {user_file()}, and restart it."
            )
        names = set(re.split(r"""[\s'"`:/,()]+""", text))
        for path in list(host.project.private):
            if name_of(path) in names and host.project.is_withheld(path):
                return (
                    f"{path} stays outside this kernel, as it is hidden or may be a credential: "
                    f"list it in `workspace_admit` in {user_file()}, and restart the kernel."
                )
        return ""

    async def complete(self, machine: Guest) -> None:
        """Send all that is still to come, for clones that will run where this host can't serve them."""
        if self._sync:
            await self._sync.of(machine)[1].fetch_all(wanted=True)

    async def finish_clone(self, clone: Guest) -> None:
        """Its body has ended. Its files stay in it, unless they are in a volume."""

    async def collect(self, clone: Guest, globs: list[str], index: int, say: Say) -> None:
        from zeish_kernel.workspace import copies

        await copies.collect(self._needed_by("--collect"), clone, globs, index, say)

    async def written(self, clone: Guest) -> list[str]:
        """The first few paths that a clone has written in the workspace."""
        from zeish_kernel.workspace import copies

        return await copies.written(self._sync, clone) if self._sync else []

    async def report(self, machine: Guest, written: str) -> list[str]:
        """Where the machine's changes have gone since the last report, and which await the user."""
        from zeish_kernel.workspace import news, reports

        if not (sync := self._sync):
            return []
        if self._is_fork:
            paths = await self.written(machine) or [written] * bool(written)
            return [f"Only in this clone, and not on the user's computer: {reports.some(paths)}"] * bool(
                paths
            )
        return await sync.of(machine)[0].peer.on_host(lambda _: news.report(sync.host, written))

    async def discard_branch(self, notebook: str, name: str) -> None:
        """What a clone of this notebook has held, when that had this name."""
        from zeish_kernel.workspace import review

        def discard(host: HostTree) -> None:
            with host.current() as project:
                review.drop(host, project.layout.for_branch(notebook, name).out)

        if self.host:
            await asyncio.to_thread(discard, self.host)

    async def serve_magic(self, name: str, machine: Guest, argument: str, say: Say) -> str:
        """The text that `%upload`, `%download` or `%changes` shows."""
        from zeish_kernel.workspace import copies

        magics = {"upload": copies.upload, "download": copies.download, "changes": copies.changes}
        return await magics[name](self._needed_by(f"%{name}"), machine, argument, say)

    def _needed_by(self, what: str) -> FileSync:
        if not self._sync:
            raise RequestRefused(f"{what} needs a workspace", "set `workspace` to add")
        return self._sync

    def describe(self) -> str:
        data = f"; data folders: {', '.join(self._data.mounts) or 'none'}" if self._data else ""
        if not (layout := self.host.project.layout if self.host else self._layout):
            return f"none{data}"
        source = "nothing from a home or system folder" if layout.broad else layout.root
        return f"{self._user.settings.workspace}: {source}, with held changes in {layout.out}/{data}"

    async def close(self) -> None:
        if self.host:
            with contextlib.suppress(OSError, HostError):
                await asyncio.to_thread(self.host.close)
