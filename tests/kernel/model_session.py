"""A real session and store, whose machines are lists of numbers. A test can make trouble at each of their steps."""

import asyncio
import json
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

from store_model import DISK, PLATFORM

from zeish_kernel import settings
from zeish_kernel.base.home import Home
from zeish_kernel.base.tasks import to_the_end
from zeish_kernel.kernel import context, origins, templates
from zeish_kernel.kernel.guest import Guest
from zeish_kernel.kernel.kernel import KernelExited, PendingRequest
from zeish_kernel.kernel.message import Message, error_content, execute_request
from zeish_kernel.kernel.session import Session
from zeish_kernel.link import Reply
from zeish_kernel.magics import Magics, replay_check
from zeish_kernel.runtime import Runtime
from zeish_kernel.store import gc
from zeish_kernel.store.pages import PageWriter
from zeish_kernel.store.qcow2 import Qcow2Writer
from zeish_kernel.store.records import Manifest, Moment, Ref
from zeish_kernel.store.store import Store
from zeish_kernel.workspace import Workspace


class ModelKernel:
    """A cell is a number, which it appends. `stuck` never ends, and ignores interrupts."""

    def __init__(self, rig, machine):
        self.ended, self.pending, self.listener = asyncio.get_running_loop().create_future(), {}, None
        self._rig, self._machine, self._interrupted = rig, machine, False

    def begin(self, channel, request, *, sent_as=None):
        pending = self.pending[request.id] = PendingRequest(request)
        self._task = asyncio.create_task(self._run(request, pending))
        return pending

    async def _run(self, request, pending):
        code, content, self._interrupted = request.content["code"], {"status": "ok"}, False
        began = {"execution_count": self._rig.session.default.last_count + 1}
        await self.listener("iopub", Message.new("execute_input", began, request))
        pending.running.set()
        await (self.ended if code == "stuck" else self._rig.point("cell", may_fail=False))
        if self.ended.done():
            return
        if self._interrupted:
            content = {"status": "error", **error_content("KeyboardInterrupt", "")}
        else:
            self._machine.values.append(int(code))
        pending.reply, pending.idle = request.reply(content), True
        self.pending.pop(request.id).end()

    async def interrupt(self):
        self._interrupted = True

    async def caught_up(self):
        pass

    def expect_end(self, reason):
        self._expected = reason

    def send(self, channel, message):
        self.abandon(self._expected)

    def abandon(self, reason):
        if not self.ended.done():
            self.ended.set_result(reason)
            while self.pending:
                self.pending.popitem()[1].end()


class ModelMachine:
    platform, driver = PLATFORM, SimpleNamespace(hold_room=lambda: None)

    def __init__(self, rig, origin, values):
        self.origin = self.node = origin
        self.values, self.runtime, self.folder = values, rig.runtime, rig.folder / "work"
        self._rig, self._pins = rig, []
        rig.running.add(self)

    async def snapshot(self, moment, refs=(), node_id=None):
        async def save():
            await self._rig.point("snapshot", may_fail=not node_id)
            self.node = await self._rig.store.call(self._rig.publish, [*self.values], moment(), refs, node_id)
            self._pins.append(self.node)
            await self._unpin(self._pins[:-1])
            return self.node

        return await to_the_end(save())

    async def _unpin(self, nodes):
        for node in nodes:
            self._pins.remove(node)
            await self._rig.store.call(self._rig.store.unpin, node)

    async def snapshot_takes_over(self, seconds):
        return self._rig.too_large

    async def report_damage(self):
        pass

    async def call(self, service, **options):
        return Reply({"network": True}, [])

    async def stop(self, keep_disk=None):
        self._rig.running.discard(self)
        await self._unpin([*self._pins])


class ModelGuest:
    contexts, comms, language, may_debug, ended = (), frozenset(), "python", False, None
    moment, refuse_magics = Guest.moment, Guest.refuse_magics

    def __init__(self, rig, machine):
        self._rig, self.machine, self.kernel = rig, machine, ModelKernel(rig, machine)

    async def start_kernel(self, info, on_lost):
        self.kernel = ModelKernel(self._rig, self.machine)
        return self.kernel

    async def stop_kernel(self, context):
        self.machine.values = []

    async def stop_all(self):
        pass

    def kill_python(self):
        self.machine.values = []
        self.kernel.abandon(KernelExited("The kernel's Python was killed by SIGSEGV."))


class ModelWorkspace(Workspace):
    """`files` is the host's copy of the machine's values."""

    in_use, files, _last = True, (), None

    def __init__(self, rig):
        super().__init__(rig.runtime)
        self._rig = rig

    async def sync(self, machine, say=None, *, no_files=False):
        if machine is not self._last:
            await self._rig.point("files", may_fail=False)
        self.files, self._last = tuple(machine.values), machine
        return True

    async def catch_up(self, machine, say=None, *, both_ways=False):
        self._last = machine


class Rig:
    def __init__(self, folder, key="", **given):
        self.folder, self.store = folder, Store(Home(folder / "home"), lazy=True)
        given = {"autosnapshot_count": 999, "workspace": "none", "spares": 0, **given}
        self.runtime = Runtime(self.store, settings.load(folder, arguments=given), folder)
        self.key, self.heard, self.running, self.too_large = key, [], set(), False
        self.trouble, self.countdown = None, 0
        """What is awaited at a machine's step, once so many have passed."""
        self._patches = [
            mock.patch.object(gc, "RESERVE", 4096),
            mock.patch.object(context, "IDLE_SECONDS", 3600),  # a test says when the user pauses
            mock.patch.object(origins, "load", self._load),
            mock.patch.object(templates, "from_template", self._from_template),
            mock.patch.object(replay_check, "check", mock.AsyncMock(return_value="")),
        ]

    async def __aenter__(self):
        for patch in self._patches:
            patch.start()
        self.template = await self.store.call(
            self.publish, [], Moment("template"), [Ref("", "template", "t")]
        )
        await self.store.call(self.store.unpin, self.template)
        self.workspace = ModelWorkspace(self)
        self.session = Session(self.runtime, Magics(), key=self.key, scope="scope", workspace=self.workspace)
        self.session.default.frontend.listeners.append(self._hear)
        await self.session.start()
        return self

    async def __aexit__(self, *exception):
        await self.session.shutdown()
        for patch in self._patches:
            patch.stop()
        pins = await self.store.call(
            lambda: self.store.db.connection.execute("SELECT * FROM pins").fetchall()
        )
        self.store.close()
        assert exception[0] or (pins, self.running) == ([], set()), (self.folder, pins, self.running)

    def publish(self, values, moment, refs, node_id=None):
        memory, disk = self.store.scratch(), self.store.scratch()
        for writer in (pages := PageWriter(memory)), Qcow2Writer(disk, DISK):
            with writer:
                writer.finish()
        parts = {"memory": memory, "disk": disk, "state": json.dumps(values).encode(), "refs": refs}
        manifest = Manifest(PLATFORM, moment)
        return self.store.publish(
            manifest, parent=None, **parts, node_id=node_id, memory_checksum=pages.checksum
        )

    async def _from_template(self, runtime, start):
        return await start(self.template)

    async def _load(self, runtime, workspace, node, reason, *extra, **options):
        await self.point("start")
        values = json.loads(await self.store.call(self.store.state, node))
        async with origins.stopped_on_error(ModelGuest(self, ModelMachine(self, node, values))) as guest:
            await self.point("wake")
            return guest

    async def point(self, name, *, may_fail=True):
        await asyncio.sleep(0)
        self.countdown -= 1
        if self.trouble and self.countdown < 0:
            trouble, self.trouble = self.trouble, None
            await trouble(may_fail)
            await asyncio.sleep(0.005)

    async def _hear(self, channel, message):
        self.heard.append(message)

    @property
    def values(self):
        return self.session.machine.values

    @property
    def said(self):
        return [m.content["text"] for m in self.heard if m.kind == "stream"] + self.runtime.notices

    def send(self, code, *, allow_stdin=True):
        request = execute_request(str(code))
        content = {**request.content, "allow_stdin": allow_stdin, "stop_on_error": True}
        self.session.default.submit("shell", request := replace(request, content=content))
        return request

    async def outcome(self, request):
        """Its error's name, or its status."""
        async with asyncio.timeout(60):
            while not any(m.is_idle and m.parent_id == request.id for m in reversed(self.heard)):
                await asyncio.sleep(0.001)
        (reply,) = (m.content for m in self.heard if m.parent_id == request.id and m.kind == "execute_reply")
        return reply.get("ename", reply["status"])

    async def run(self, *cells, **options):
        """All at once. Returns their outcomes."""
        return [await self.outcome(request) for request in [self.send(code, **options) for code in cells]]
