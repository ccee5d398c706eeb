"""Carries a build's steps out in its machine."""

from __future__ import annotations

import asyncio
import contextlib
import shlex
from collections.abc import AsyncIterator
from pathlib import Path

from zeish_kernel.api.exceptions import SandboxException
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.fields import Answer
from zeish_kernel.base.race import first
from zeish_kernel.errors import ZeishError
from zeish_kernel.kernel import preload
from zeish_kernel.kernel.kernel import KernelStopped
from zeish_kernel.kernel.session import Session
from zeish_kernel.sandboxes.files import send_all
from zeish_kernel.sandboxes.templates.log import Log, Output
from zeish_kernel.sandboxes.templates.plan import Plan, Step

_READY_SECONDS = 600
_UNWATCHED_START = "sleep 20"
"""The ready command of a start command that has none, as in E2B."""
_ADD_ACCOUNT = """
id -u "$name" > /dev/null 2>&1 && exit
shell=$(command -v bash || echo /bin/sh) home=/home/$name
if command -v useradd > /dev/null; then useradd -M -d "$home" -s "$shell" "$name"
else adduser -D -s "$shell" "$name"; fi &&
mkdir -p "$home" && { cp -Rn /etc/skel/. "$home" 2> /dev/null; chown -R "$name:$(id -g "$name")" "$home"; }
"""
_GIVE_SUDO = (
    "mkdir -p /etc/sudoers.d && umask 337 && echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/user"
)


class Steps:
    def __init__(self, session: Session, log: Log) -> None:
        self._session, self._machine, self._log = session, session.machine, log

    async def _ask(self, service: str, **args: object) -> Answer:
        return Answer((await self._machine.call(f"template.{service}", args, seconds=300)).data)

    async def _execute(self, command: str, user: str, cwd: str, output: Output) -> int:
        """A cancel leaves the command running."""
        with self._machine.open("commands.run") as channel, contextlib.closing(output):
            await channel.send({"cmd": command, "user": user, "cwd": cwd})
            async for data, blobs in channel:
                if "exit_code" in data:
                    return Answer(data).number("exit_code")
                output.add(b"".join(blobs), is_error=data.get("stream") == "stderr")
        raise SandboxException("The guest didn't say how the command ended", "build again")

    async def _require(self, command: str, user: str, cwd: str = "/", what: str = "The command") -> None:
        if code := await self._execute(command, user, cwd, output := Output(self._log)):
            said = f" ({output.last_words})" if output.last_words else ""
            raise SandboxException(
                f"{what} ended with exit status {code}{said}", "correct it, and build again"
            )

    async def _add_account(self, name: str) -> None:
        await self._require(f"name={shlex.quote(name)}{_ADD_ACCOUNT}", "0", what=f"Adding the user {name}")

    async def begin(self) -> None:
        """E2B's steps expect `user`, who has `sudo`."""
        await self._add_account("user")
        await self._require(_GIVE_SUDO, "0", what="Giving `user` sudo")
        await self._ask("begin")

    async def take(self, step: Step, upload: Path) -> None:
        first_argument = step.args[0]
        if step.kind == "RUN":
            place = await self._ask("context", user=step.argument(1))
            await self._require(first_argument, place.text("user"), place.path("cwd"))
        elif step.kind == "COPY":
            await self._copy(step, upload)
        elif step.kind == "ENV":
            await self._ask("env", env=dict(zip(step.args[::2], step.args[1::2], strict=True)))
        elif step.kind == "WORKDIR":
            await self._ask("workdir", path=first_argument)
        else:
            if not (name := first_argument.partition(":")[0]).isdecimal():
                await self._add_account(name)
            await self._ask("user", user=first_argument)

    async def _copy(self, step: Step, upload: Path) -> None:
        async def chunks() -> AsyncIterator[bytes]:
            with upload.open("rb") as file:
                while chunk := await asyncio.to_thread(file.read, 1 << 20):
                    yield chunk

        if not upload.exists():
            raise SandboxException("Its files haven't been uploaded", "build again, which uploads them")
        source, target, owner, mode = map(step.argument, range(4))
        with self._machine.open("template.copy") as channel:
            await channel.send(
                {"source": source, "target": target, "owner": owner, "mode": int(mode, 8) if mode else None}
            )
            await send_all(channel, chunks())
            await channel.receive()

    async def finish(self, plan: Plan, free_bytes: int) -> None:
        """Leave only the start command running. Each sandbox forks a kernel of its own, with its own variables."""
        session, machine = self._session, self._machine
        await self._stop_all()
        try:  # which also renews what the next kernel is forked from, if a step has changed its packages
            await session.default.slot.get(for_cell=True)
        except ZeishError as error:
            self._log.say(f"Cells won't run in this template. {error.cause}.", "warn")
        await self._stop_all()
        await self._ask("warm", preload=preload.in_every_kernel(session.runtime))
        if (free := Answer((await machine.call("usage")).data).number("disk_free")) < free_bytes:
            raise SandboxException(
                f"The steps leave only {free >> 20} MiB of the disk free", "lower `min_free_disk_mb`"
            )
        if machine.platform.image_name == "desktop":
            await machine.call("desktop.start", {"width": 1024, "height": 768}, seconds=120)
        if start := (await machine.call("template.start", {"cmd": plan.start, "ready": plan.ready})).data:
            command, ready, user, cwd = (
                Answer(start).text(n, 1 << 17) for n in ("cmd", "ready", "user", "cwd")
            )
            await first(
                self._start(command, user, cwd), self._await_ready(ready or _UNWATCHED_START, user, cwd)
            )

    async def _stop_all(self) -> None:
        await self._session.contexts.stop_kernels(KernelStopped("The template's steps have ended."))
        await self._session.guest.stop_all()

    async def _start(self, command: str, user: str, cwd: str) -> None:
        """It ends only by failing."""
        if command:
            self._log.say(f"Running the start command: {command[:200]}")
            await self._require(command, user, cwd, "The start command")
        await asyncio.Future()

    async def _await_ready(self, command: str, user: str, cwd: str) -> None:
        self._log.say(f"Waiting for the ready command: {command[:200]}")
        failed = output = Output(self._log)  # later tries would only repeat the first
        try:
            async with asyncio.timeout(patience(_READY_SECONDS)):
                while await self._execute(command, user, cwd, output):
                    failed, output = output, Output(None)
                    await asyncio.sleep(0.5)
        except TimeoutError:
            said = f" ({failed.last_words})" if failed.last_words else ""
            raise SandboxException(
                f"The ready command didn't pass in {_READY_SECONDS // 60} minutes{said}",
                "check it, and the start command's output in the log",
            ) from None
