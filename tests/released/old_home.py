"""A home that an earlier release has made and filled, with that release's code alone.

It is not the shared home, and is filled before today's code first opens it, as a release refuses a store
that a later one has upgraded.
"""

import json
import os
import shutil
import subprocess

from images.making import entry, layer
from jupyter_client.session import Session
from notebook_kernel import NotebookKernel
from server.running import ZEISH, Server

from zeish_kernel.base.deadlines import patience

SETTINGS = {"ZEISH_MEMORY": "2G", "ZEISH_VCPUS": "1", "ZEISH_PRELOAD": "false"}
"""The same for the command, the relay, the SDK and the server, so that one template serves them all."""

STATE = """\
import subprocess
data = bytearray(b'ab' * (8 << 20))
open('/root/kept', 'w').write('precious')
child = subprocess.Popen(['cat'], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
child.stdin.write(b'before ')
"""


class OldHome:
    def __init__(self, release, folder):
        self.release, self.folder = release, folder
        self.path, self.archive = folder / "home", folder / "old.zeish"
        self.env = {"ZEISH_HOME": str(self.path), **SETTINGS}
        self.plain_spec, self.warm_spec = f"plain-{release.name}", f"warm-{release.name}"
        self.paused = {}
        """What `pause_sandbox.py` printed, for `embedded` and for `server`."""
        self.refusal = self.refused_for = None
        """How today's `zeish gc` ended beside a running kernel of the release, and that kernel's pid."""

    def fill(self, shared_home, default_image):
        self._write_images(shared_home, default_image)
        self._zeish("install", "--name", self.plain_spec, "--envs", "FROM_SPEC=yes", "--workspace", "none")
        self._take_snapshots()
        self._zeish("export", "old", self.archive)
        self._zeish("install", "--name", self.warm_spec, "--from-snapshot", "old")
        self._write_output()
        self._begin_restart()
        self._pause_sandboxes()

    def kernel(self, project, env=None, manager=None, **settings):
        """A kernel of the notebook in the folder `project`, not yet started. It runs today's code."""
        (cwd := self.folder / project).mkdir(exist_ok=True)
        (cwd / "work.ipynb").touch()
        settings = {"autosnapshot": "off", **settings}
        return NotebookKernel(cwd, "work.ipynb", {**self.env, **(env or {})}, settings, manager or {})

    def restarted_connection(self):
        """What Jupyter keeps across a restart, as a KernelManager's arguments."""
        return {"connection_file": str(self.folder / "restarted.json"), "session": Session(key=b"restarted")}

    def _zeish(self, *words):
        return self.release.zeish(*words, cwd=self.folder, env=self.env)

    def _write_images(self, shared_home, image):
        self.path.mkdir(mode=0o700)
        (self.path / "linux").symlink_to(shared_home / "linux")
        root = self.folder / "default.squashfs"
        shutil.copyfile(image["root"], root)
        record = {name: image[name] for name in ("python", "workdir", "user")}
        record["env"] = {**image["env"], "WRITTEN_BY": self.release.name}
        tiny = layer(self.folder / "tiny.tar", entry("srv/note", b"tiny", uid=7), entry("link", link="srv"))
        self.release.program("write_images", root, json.dumps(record), tiny, cwd=self.folder, env=self.env)

    def _take_snapshots(self):
        kernel = self.kernel("saved", self.release.env)
        try:
            kernel.start().run(STATE)
            kernel.run("%%fork --into kept --keep word in ['clone']\nopen('/root/word', 'w').write(word)")
            kernel.run("%snapshot old -m 'from before'")
            self.kept_clone = kernel.value("kept[0].snapshot")
            self.release.assert_ran_in(kernel.pid)
        finally:
            kernel.stop()

    def _write_output(self):
        kernel = self.kernel("outputs", self.release.env)
        (kernel.cwd / "many").mkdir()
        for name in ("own.csv", *(f"many/{number}.txt" for number in range(450))):
            (kernel.cwd / name).touch()
        (kernel.cwd / "big.dat").write_bytes(b"ok" * (1 << 20))
        try:
            kernel.start().run(
                "import os; os.remove('own.csv')\n"
                "open('made.csv', 'w').write('old'); open('made.pkl', 'w').write('old')"
            )
            kernel.run("%snapshot before")
            kernel.run("open('made.csv', 'w').write('later'); open('after.csv', 'w').close()")
            self.release.assert_ran_in(kernel.pid)
        finally:
            kernel.stop()

    def _begin_restart(self):
        kernel = self.kernel("restarted", self.release.env, self.restarted_connection())
        try:
            # As a setting it would outlast the restart, and 0.1.0 might save the new Python as one more step.
            kernel.start().run("%autosnapshot every")
            kernel.run("step = 1; open('/root/step', 'w').write('one')")
            gc = [*ZEISH, "gc", "--automatic"]
            self.refusal = subprocess.run(gc, env={**os.environ, **self.env}, capture_output=True, text=True)
            self.refused_for = kernel.pid
            kernel.run("step = 2; open('/root/step', 'w').write('two')")
            self.release.assert_ran_in(kernel.pid)
            relay = kernel.manager.provisioner.process
            kernel.manager.shutdown_kernel(restart=True)
            relay.wait(patience(60))  # it holds the home while it waits for a launch, and then while it saves
        finally:
            kernel.stop()

    def _pause_sandboxes(self):
        def pause(env):
            return json.loads(self.release.program("pause_sandbox", cwd=self.folder, env=env))

        self.paused["embedded"] = pause(self.env)
        with Server(env={**self.env, **self.release.env}, defaults=True) as server:
            self.paused["server"] = pause(server.env)
            self.release.assert_ran_in(server.process.pid)
