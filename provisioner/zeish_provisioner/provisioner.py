"""The jupyter_client provisioner. It hands the relay the kernelspec's settings, and keeps it across a restart."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from typing import Any

from jupyter_client.connect import KernelConnectionInfo
from jupyter_client.provisioning.local_provisioner import LocalProvisioner

from zeish_kernel.kernelspec import RELAY, relay_argv
from zeish_kernel.settings import Settings
from zeish_provisioner import restart
from zeish_provisioner.spare_pool import Recipe, pool

_SHUTDOWN_SECONDS = 60.0
_PLAIN_LAUNCH = {"env", "cwd", "kernel_id", "extra_arguments"}
"""Any other argument, such as `stdout`, needs a new process."""


class ZeishProvisioner(LocalProvisioner, Settings):  # type: ignore[metaclass]
    """Each setting is a trait, so `c.ZeishProvisioner.memory = "8G"` works as the kernelspec's `config` does."""

    def __init__(self, **traits: Any) -> None:
        # The relay checks the kernelspec's values, so that a mistake shows in the notebook and not in a log.
        own = {
            name: traits.pop(name)
            for name in ("kernel_id", "kernel_spec", "parent", "config")
            if name in traits
        }
        super().__init__(**own)
        self._from_spec = traits
        self._channel: restart.RestartChannel | None = None
        self._launched_with: object = None
        self._patient_until = 0.0
        self._stopped: subprocess.Popen[bytes] | None = None
        """A relay that waits to be launched again. To Jupyter it has exited."""

    async def pre_launch(self, **kwargs: Any) -> dict[str, Any]:
        kwargs = await super().pre_launch(**kwargs)
        command = kwargs["cmd"]
        if RELAY not in command:
            # Any other command would run on the host: a stock kernelspec has been sent here on purpose.
            command = relay_argv(os.path.realpath(self.parent.connection_file))  # type: ignore[union-attr]
        configured = {
            name: getattr(self, name)
            for name in self.config.get(type(self).__name__, {})
            if name in Settings.class_trait_names()
        }
        kwargs["cmd"] = [*command, "--config", json.dumps({**configured, **self._from_spec})]
        return kwargs

    async def launch_kernel(self, cmd: list[str], **kwargs: Any) -> KernelConnectionInfo:
        launch = (
            cmd,
            {**kwargs, "env": dict(kwargs.get("env") or os.environ), "cwd": kwargs.get("cwd") or os.getcwd()},
        )
        if self._stopped and self._channel and launch == self._launched_with:
            self._channel.say(restart.RESUME)
            if await self._channel.hear() == restart.RESUMED:
                self.process, self._stopped = self._stopped, None
                return self.connection_info
        await self._let_go()
        if sys.platform != "linux":
            return await super().launch_kernel(cmd, **kwargs)
        ours, theirs = socket.socketpair()
        self._channel, self._launched_with = restart.RestartChannel(ours), launch
        env, cwd = launch[1]["env"], launch[1]["cwd"]
        with theirs, pool.listen(Recipe.of(cmd, env)) as orders:
            fds = [theirs.fileno(), orders.fileno()]
            if {name for name, value in kwargs.items() if value is not None} <= _PLAIN_LAUNCH:
                parent = {"JPY_PARENT_PID": str(os.getpid())}
                if spare := await pool.claim(cmd, {**env, **parent}, cwd, [1, 2, *fds]):
                    self.process, self.pid, self.pgid, self.cwd = spare, spare.pid, spare.pid, cwd
                    return self.connection_info
            options = ["--provisioner-fd", str(fds[0]), "--orders-fd", str(fds[1])]
            return await super().launch_kernel([*cmd, *options], pass_fds=fds, **kwargs)

    async def poll(self) -> int | None:
        while self._channel and (word := self._channel.heard()):
            if word == restart.STOPPED:
                self._stopped, self.process = self.process, None
            self._patient_until = time.monotonic() + _SHUTDOWN_SECONDS / 2
        return await super().poll()

    async def terminate(self, restart: bool = False) -> None:
        """Jupyter calls this when it has waited half its time, and kills the relay after the other half."""
        while await self.poll() is None and time.monotonic() < self._patient_until:
            await asyncio.sleep(0.1)
        await super().terminate(restart)

    async def wait(self) -> int | None:
        while await self.poll() is None:
            await asyncio.sleep(0.02)
        return await super().wait()

    async def cleanup(self, restart: bool = False) -> None:
        if not restart:
            if self._stopped:
                self._stopped.terminate()
            await self._let_go()
        await super().cleanup(restart)

    async def _let_go(self) -> None:
        """A stopped relay takes the closed channel as its cue to exit."""
        if self._channel:
            self._channel.close()
        relay, self._stopped, self._channel = self._stopped, None, None
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        while relay and relay.poll() is None:
            if time.monotonic() > deadline:
                relay.kill()
            await asyncio.sleep(0.02)

    def get_shutdown_wait_time(self, recommended: float = 5.0) -> float:
        """The last files and a restart's machine are saved at shutdown. The relay exits as soon as they are."""
        return max(recommended, _SHUTDOWN_SECONDS)
