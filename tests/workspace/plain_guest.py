"""The guest's own workspace code on a plain folder, with no VM. It has no placeholders and no gates."""

import asyncio
import contextlib
import json
import os
import queue
import shutil
import stat
from dataclasses import dataclass, field
from pathlib import Path

from zeish_guest.workspace import recovery
from zeish_guest.workspace.calls import Calls
from zeish_guest.workspace.replica import Replica
from zeish_kernel import settings
from zeish_kernel.base.home import Home
from zeish_kernel.base.tasks import Tasks
from zeish_kernel.errors import MachineError
from zeish_kernel.link import Reply
from zeish_kernel.workspace import Workspace, review


def _carried(data):
    return json.loads(json.dumps(data))


class _Channel:
    def __init__(self, serve):
        self._serve, self._loop = serve, asyncio.get_running_loop()
        self._to_guest, self._to_host, self._running = queue.SimpleQueue(), asyncio.Queue(), None

    async def send(self, data, *blobs):
        self._to_guest.put((_carried(data), list(blobs)))
        self._running = self._running or self._loop.run_in_executor(None, self._run)

    def _run(self):
        call = _Call(
            self._to_guest.get, lambda item: self._loop.call_soon_threadsafe(self._to_host.put_nowait, item)
        )
        try:
            if (answer := self._serve(call)) is not None:
                call.send(answer)
        except Exception as error:
            call.put(error)

    async def receive(self):
        if isinstance(item := await self._to_host.get(), Exception):
            raise item
        return item


class _Call:
    def __init__(self, receive, put):
        self.receive, self.put = receive, put
        self.args, self.blobs = receive()

    def send(self, data, *blobs):
        self.put(Reply(_carried(data), list(blobs)))


class _Silent:
    async def send(self, data):
        await asyncio.Future()


class PlainGuest:
    """A workspace's `Guest`. Its tree is `folder`. `lies` has a function, by service, that changes its answers."""

    def __init__(self, disk, *, booted=False, is_volume=False):
        self.disk, self.folder, self.lies, self.sent = disk, disk / "root", {}, 0
        self.is_volume = is_volume
        self.tasks, self.died = Tasks(), asyncio.get_running_loop().create_future()
        self.replica = Replica("", str(disk / "own"), (os.getuid(), os.getgid()), is_volume=is_volume)
        recovery.take_up(self.replica, booted=booted)
        self._calls = Calls(self.replica, "" if is_volume else "/nowhere")

    def _serve(self, name, call):
        call.args |= {"root": str(self.folder)} if name == "begin" else {}
        send, lie = call.send, self.lies.get(name, lambda data, blobs: None)

        def counted(data, *blobs):
            lie(data, blobs := list(blobs))
            self.sent += sum(map(len, blobs))
            send(data, *blobs)

        call.send = counted
        return getattr(self._calls, f"do_{name}")(call)

    def open(self, service, limit=0):
        name = service.removeprefix("volume." if self.is_volume else "tree.")
        is_silent = name in ("watch", "wants", "data.serve")
        return contextlib.nullcontext(
            _Silent() if is_silent else _Channel(lambda call: self._serve(name, call))
        )

    async def call(self, service, args=None, *blobs, **options):
        with self.open(service) as channel:
            await channel.send(args or {}, *blobs)
            return await channel.receive()

    def copy_to(self, disk):
        """As a snapshot does. A copy has other inodes, so the base is told of them."""
        with self.replica.lock:
            (changes := self.replica.changes).look()
            shutil.copytree(self.folder, disk / "root", symlinks=True)
            base = _carried(self.replica.record.base)
            for path, row in base.items():
                if path not in changes.dirty:
                    row[1] = changes.stamp(path, str(disk / "root" / path))
            (disk / "own").mkdir()
            facts = {**self.replica.record.facts, "root": str(disk / "root")}
            (disk / "own/journal-2").write_text(json.dumps({"facts": facts, "base": base}))
        return PlainGuest(disk, is_volume=self.is_volume)

    async def stop(self):
        if not self.died.done():
            self.died.set_result(MachineError("The machine has been stopped."))
            await self.tasks.cancel()
            if self.replica.record.facts:
                self.replica.changes.close()
            if self._calls._outside:
                self._calls._outside.close()


@dataclass
class Kernel:
    """A workspace with its machine, and that workspace's `User`. Files move only when a test says so."""

    settings: settings.Settings
    folder: Path
    notebook: Path | None
    home: Home
    disks: object
    notices: list = field(default_factory=list)

    def notify(self, text):
        self.notices.append(text)

    async def start(self, guest=None, reason="new"):
        self.workspace = Workspace(self)
        self.workspace.owner = str(self.notebook)
        await self._turn_to(guest or PlainGuest(next(self.disks)), reason)
        return self

    async def branch_off(self, kernel):
        self.workspace = Workspace(self, branch=(kernel.notebook.stem, "fix"))
        await self._turn_to(kernel.snapshot(), "start")
        return self

    async def _turn_to(self, guest, reason):
        self.guest = guest
        await self.workspace.attach(guest, reason)
        self.first = await self.sync()

    @property
    def here(self):
        """The notebook's folder in the machine."""
        return self.guest.folder / self.project.layout.folder

    @property
    def project(self):
        return self.workspace.host.project

    async def sync(self):
        """Returns what it said."""
        self.is_out = await self.workspace.sync(self.guest)
        said, self.notices[:] = "\n".join(self.notices), []
        return said

    async def write(self, *names, content=b"x"):
        for name in names:
            (self.here / name).parent.mkdir(parents=True, exist_ok=True)
            (self.here / name).write_bytes(content)
        return await self.sync()

    def snapshot(self):
        return self.guest.copy_to(next(self.disks))

    async def restore(self, snapshot):
        return await self._move_to(snapshot.copy_to(next(self.disks)), "restore")

    async def reset(self):
        return await self._move_to(PlainGuest(next(self.disks)), "new")

    async def _move_to(self, guest, reason):
        old = self.guest
        await self._turn_to(guest, reason)
        await old.stop()
        return self.first

    async def kill(self):
        """The next kernel goes on from its disk."""
        await self.guest.stop()
        self.project.tree.close()
        self.workspace.host.ledger.close()
        await self.start(PlainGuest(self.guest.disk, booted=True))

    def held(self):
        self.project.tree.walk_if_blind()
        with self.workspace.host.current() as project:
            return {one.path: one for one in review.listing(project)}

    def settle(self, *paths, apply):
        with (host := self.workspace.host).current() as project:
            review.settle(host, review.chosen(project, paths or [""]), apply=apply)

    async def stop(self):
        await self.guest.stop()
        await self.workspace.close()


def tree_of(folder, *, times=False):
    """All that a program can see, apart from the output folders and git's."""
    found = {}
    for top, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name not in ("zeish-out", ".git")]
        for path in (Path(top, name) for name in (*folders, *files)):
            status, name = path.lstat(), str(path.relative_to(folder))
            if stat.S_ISREG(status.st_mode):
                found[name] = (
                    (path.read_bytes(), status.st_mode, status.st_mtime_ns) if times else path.read_bytes()
                )
            else:
                found[name] = f"-> {os.readlink(path)}" if path.is_symlink() else "folder"
    return found


def files_under(folder):
    """Without links, and without what zeish keeps for itself in an output folder."""
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    ours = [path for path in files if ".zeish" not in path.parts and path.parent.name != "zeish-out"]
    return {str(path.relative_to(folder)) for path in ours if "_earlier" not in path.parts}
