"""A context on a kernel that a test scripts, so that its queue can be tested with no machine."""

import asyncio
from dataclasses import replace

from zeish_kernel.kernel.context import Context
from zeish_kernel.kernel.kernel import KernelExited, KernelStartFailed, KernelStopped, PendingRequest
from zeish_kernel.kernel.message import Message, error_content, execute_request


async def settle(turns=60):
    """Let every task that can go on do so."""
    for _ in range(turns):
        await asyncio.sleep(0)


class ScriptedKernel:
    """Each cell runs until the test ends it."""

    def __init__(self, ran):
        self.listener = None
        self.ended = asyncio.get_running_loop().create_future()
        self.cell = None
        self._ran = ran
        self._expected = None

    def begin(self, channel, request, *, sent_as=None):
        pending = PendingRequest(request)
        if self.ended.done():
            pending.unread = True
            pending.end()
        elif request.kind != "execute_request":
            pending.reply = request.reply({"status": "ok"})
            pending.end()
        else:
            self._ran.append((request.content["code"], "overlapping" if self.cell else "alone"))
            self.cell = pending
            pending.running.set()
        return pending

    def finish(self, error=None):
        if cell := self.cell:
            content = {"status": "error", **error_content(error, "")} if error else {"status": "ok"}
            self.cell, cell.reply, cell.idle = None, cell.message.reply(content), True
            cell.end()

    def die(self):
        self.abandon(self._expected or KernelExited("The kernel's Python was killed by SIGSEGV."))

    def send(self, channel, message):
        if message.kind == "shutdown_request":
            self.die()

    async def interrupt(self):
        self.finish("KeyboardInterrupt")

    async def caught_up(self):
        pass

    def expect_end(self, reason):
        self._expected = reason

    def abandon(self, reason):
        if not self.ended.done():
            self.ended.set_result(reason)
            if self.cell:
                self.cell.end()
            self.cell = None


class Hooks:
    """Each raises what a test has put in `faults` under its name, once."""

    has_idle_work = False

    def __init__(self):
        self.faults = {}

    def _pass(self, name):
        if fault := self.faults.pop(name, None):
            raise fault

    async def instead(self, cell):
        return False

    async def before(self, cell):
        self._pass("before")

    def has_work_after(self, cell):
        return False

    async def after(self, cell, reply):
        self._pass("after")

    def ended(self, cell):
        self._pass("ended")

    async def idle(self):
        pass

    def kernel_ended(self):
        pass


class Scripted:
    """A context, the source of its kernels, and its one client."""

    def __init__(self, gate=None):
        self.kernels, self.ran, self.heard = [], [], []
        self.starts, self.broken = 0, False
        self.may_start = asyncio.Event()
        self.may_start.set()
        self.hooks = Hooks()
        self.context = Context(self, self.hooks, [], gate)
        self.context.frontend.listeners.append(self._hear)

    async def __aenter__(self):
        self.context.open()
        await self.context.slot.get(for_cell=True)
        return self

    async def __aexit__(self, *exception):
        reason = KernelStopped("The kernel has been shut down.")
        self.context.close(reason)
        await self.context.stop_kernel(reason)
        await self.context.finish()

    async def _hear(self, channel, message):
        self.heard.append(message)

    async def start(self):
        self.starts += 1
        await asyncio.sleep(0)
        await self.may_start.wait()
        if self.broken:
            raise KernelStartFailed("The kernel's Python exited with status 1 as it started")
        self.kernels.append(ScriptedKernel(self.ran))
        return self.kernels[-1]

    async def kill(self):
        await asyncio.sleep(0)
        for kernel in self.kernels:
            kernel.die()

    @property
    def kernel(self):
        return self.kernels[-1]

    def send(self, code, *, stop_on_error=True):
        request = execute_request(code)
        request = replace(request, content={**request.content, "stop_on_error": stop_on_error})
        self.context.submit("shell", request)
        return request

    def ask(self, kind):
        self.context.submit("shell", request := Message.new(kind, {}))
        return request

    def of(self, request):
        return [message for message in self.heard if message.parent_id == request.id]

    def outcome(self, request):
        """None until it has ended. Then its error's name or its status, which came between one busy and one idle."""
        heard = self.of(request)
        if not any(message.is_idle for message in heard):
            return None
        steps = [
            m.content.get("execution_state", "reply") for m in heard if m.kind not in ("error", "stream")
        ]
        assert steps == ["busy", "reply", "idle"]
        (reply,) = (message.content for message in heard if message.kind.endswith("_reply"))
        return reply.get("ename", reply["status"])

    @property
    def restarts_announced(self):
        return sum(message.content.get("execution_state") == "restarting" for message in self.heard)
