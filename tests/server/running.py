"""A real `zeish serve` on loopback, as a test drives it."""

import os
import subprocess
import sys
import time

import httpx

from zeish_kernel.base.deadlines import patience

KEY = "test-key-" + os.urandom(12).hex()
ZEISH = [sys.executable, "-c", "import sys; from zeish_kernel.cli import main; sys.exit(main())"]


def until(condition, seconds=60):
    deadline = time.monotonic() + patience(seconds)
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.2)
    return value


def new_name():
    return f"test-{os.urandom(6).hex()}"


class Server:
    def __init__(self, *flags, env=None, verify=True, defaults=False, prefix=(), fds=()):
        """Unless it has the `defaults`, it has a name of its own, and leaves no sandbox in the tests' home."""
        self.name = (
            flags[flags.index("--name") + 1] if "--name" in flags else "api" if defaults else new_name()
        )
        self._flags = flags if defaults else ("--name", self.name, "--no-pause-on-stop", *flags)
        self._verify, self._prefix, self._fds = verify, prefix, fds
        self._env = {**os.environ, "ZEISH_API_KEY": KEY, **(env or {})}

    def __enter__(self):
        argv = [*self._prefix, *ZEISH, "serve", "--port", "0", "--max-machines", "8", *self._flags]
        self.process = subprocess.Popen(
            argv, env=self._env, stdout=subprocess.PIPE, text=True, pass_fds=self._fds
        )
        self.url = self.process.stdout.readline().split()[-1]
        self.access = {"api_url": self.url, "api_key": KEY}
        self.env = {"ZEISH_API_URL": self.url, "ZEISH_API_KEY": KEY}
        self.e2b_env = {
            "E2B_API_URL": self.url,
            "E2B_SANDBOX_URL": self.url,
            "E2B_VOLUME_API_URL": self.url,
            "E2B_API_KEY": KEY,
        }
        self._status = 0
        self.http = httpx.Client(
            base_url=f"{self.url}/api/v1",
            headers=bearer(KEY),
            timeout=patience(120),
            trust_env=False,
            verify=self._verify,
        )
        return self

    def keys(self, *words):
        """What `zeish keys` prints."""
        argv = [*ZEISH, "keys", *words, "--name", self.name]
        return subprocess.run(argv, env=self._env, check=True, capture_output=True, text=True).stdout.strip()

    def kill(self):
        self.process.kill()
        self._status = self.process.wait()

    def __exit__(self, *exception):
        self.http.close()
        self.process.terminate()
        try:
            assert self.process.wait(patience(60)) == self._status
        finally:
            self.process.kill()
            self.process.stdout.close()


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}
