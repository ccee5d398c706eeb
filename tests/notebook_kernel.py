"""A real kernel behind a stock jupyter_client, as a test drives it."""

import ast
import os
import queue
import time
from dataclasses import dataclass, field

from jupyter_client import KernelManager

from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.home import Home
from zeish_kernel.machine import folders
from zeish_kernel.store import names, scopes
from zeish_kernel.store.store import Store


@dataclass
class Run:
    """What one request got."""

    reply: dict
    messages: list = field(default_factory=list)

    def of(self, kind):
        return [message["content"] for message in self.messages if message["msg_type"] == kind]

    def stream(self, name):
        return "".join(content["text"] for content in self.of("stream") if content["name"] == name)

    @property
    def status(self):
        return self.reply["status"]

    @property
    def stdout(self):
        return self.stream("stdout")

    @property
    def stderr(self):
        return self.stream("stderr")

    @property
    def shown(self):
        """The plain text of everything displayed."""
        return "\n".join(content["data"].get("text/plain", "") for content in self.of("display_data"))

    @property
    def error(self):
        return f"{self.reply['ename']}: {self.reply['evalue']}" if self.status == "error" else None


class NotebookKernel:
    def __init__(self, cwd, notebook, env, settings, manager):
        self.cwd, self.notebook, self.settings = cwd, notebook, settings
        self.env = {**os.environ, **env}
        self.env.update({f"ZEISH_{name.upper()}": str(value) for name, value in settings.items()})
        if notebook:
            self.env["JPY_SESSION_NAME"] = str(cwd / notebook)
        self.manager = KernelManager(**{"kernel_name": "zeish", **manager})
        self.client = None
        self.heard = []
        """Every iopub message so far."""
        self._replies = {}

    def start(self):
        self.manager.start_kernel(cwd=str(self.cwd), env=self.env)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=patience(120))
        return self

    def restart(self, **options):
        self.manager.restart_kernel(**options)
        self.client.wait_for_ready(timeout=patience(120))

    def stop(self):
        if self.client:
            self.client.stop_channels()
            self.client = None
        if self.manager.has_kernel:
            self.manager.shutdown_kernel()

    def remove_snapshots(self):
        with Store(self.home) as store:
            scope = self.settings.get("snapshot_scope") or scopes.of_path(store, self.cwd / self.notebook)
            names.drop_scope(store, scope)

    @property
    def home(self):
        return Home(self.env["ZEISH_HOME"])

    @property
    def pid(self):
        """The relay's."""
        return self.manager.provisioner.pid

    def machines(self):
        """The relay's running machines, by id."""
        return {name: record for name, record in folders.running(self.home) if record.pid == self.pid}

    def machine(self):
        """The id of the relay's one machine, once those that it left or started on a guess have stopped."""
        deadline = time.monotonic() + patience(60)
        while len(machines := self.machines()) > 1 and time.monotonic() < deadline:
            time.sleep(0.05)
        (name,) = machines
        return name

    def send(self, code, **options):
        return self.client.execute(code, **options)

    def until(self, wanted, timeout=120):
        """The first iopub message, heard already or still to come, that `wanted` accepts."""
        deadline, looked = time.monotonic() + patience(timeout), 0
        while True:
            for message in self.heard[looked:]:
                if wanted(message):
                    return message
            looked = len(self.heard)
            try:
                self.heard.append(self.client.get_iopub_msg(timeout=max(0, deadline - time.monotonic())))
            except queue.Empty:
                raise TimeoutError(f"Not heard. The last were {self.heard[-3:]!r:.3000}") from None

    def until_printed(self, request, text):
        self.until(
            lambda m: m["parent_header"].get("msg_id") == request and text in m["content"].get("text", "")
        )

    def wait(self, request, timeout=120):
        def ours(message):
            return message["parent_header"].get("msg_id") == request

        self.until(lambda m: ours(m) and m["content"].get("execution_state") == "idle", timeout)
        while request not in self._replies:
            reply = self.client.get_shell_msg(timeout=patience(timeout))
            parent = reply["parent_header"]["msg_id"]
            assert parent not in self._replies, "a request got two replies"
            self._replies[parent] = reply["content"]
        return Run(self._replies[request], [message for message in self.heard if ours(message)])

    def attempt(self, code, timeout=120, **options):
        """Run a cell that may fail."""
        return self.wait(self.send(code, **options), timeout)

    def run(self, code, timeout=120, **options):
        run = self.attempt(code, timeout, **options)
        assert run.status == "ok", "\n".join([*run.reply.get("traceback", [run.status]), run.stderr])
        return run

    def value(self, expression):
        """The value of an expression whose repr is a literal. This is no step for %undo."""
        run = self.run("", silent=True, user_expressions={"value": f"repr(({expression}))"})
        result = run.reply["user_expressions"]["value"]
        assert result["status"] == "ok", result
        return ast.literal_eval(ast.literal_eval(result["data"]["text/plain"]))
