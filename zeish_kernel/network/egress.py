"""The way out of a VMM's network namespace: a packet filter, then slirp4netns, and only then the tap."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import importlib.util
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from zeish_kernel.base.addresses import show
from zeish_kernel.base.deadlines import patience
from zeish_kernel.base.programs import require
from zeish_kernel.errors import HostError
from zeish_kernel.network import rules
from zeish_kernel.network.judge import Judge, own_addresses
from zeish_kernel.vmm.launch import Process
from zeish_kernel.vmm.layout import TAP

_NS_GET_USERNS = 0xB701
_ROOT = Path("/")
_SLIRP = [
    *("--netns-type=path", f"--cidr={rules.INSIDE_4}", "--mtu=9000", "--enable-ipv6"),
    *("--disable-host-loopback", "--disable-dns", "--enable-sandbox", "--enable-seccomp"),
]


class Egress:
    def __init__(self, namespace: int, judge: Judge) -> None:
        """`namespace` is a descriptor of the VMM's network namespace, which stays the caller's."""
        if os.path.samestat(os.fstat(namespace), os.stat("/proc/self/ns/net")):
            raise HostError("the VMM has no network namespace of its own")
        self._judge = judge
        self._held = contextlib.ExitStack()
        self._fds = [fcntl.ioctl(namespace, _NS_GET_USERNS), namespace]
        self._held.callback(os.close, self._fds[0])
        user, self._net = (f"/proc/self/fd/{fd}" for fd in self._fds)
        nsenter = require("nsenter", "util-linux")
        self._as_owner = [nsenter, "--preserve-credentials", f"--user={user}"]
        self._enter = [*self._as_owner, f"--net={self._net}"]
        self._loaded = ""
        self._loading = asyncio.Lock()
        self.slirp: Process | None = None

    async def start(self) -> None:
        """After a failure, which is a HostError with a clause, the guest still reaches nothing.

        Call it again once a policy that was closed has opened.
        """
        await self.refresh()
        uplink = [] if self._judge.policy.closed else [rules.UPLINK]
        if uplink:
            await self._start_slirp()
        spec = importlib.util.find_spec("pyroute2")
        if not spec or not spec.origin:
            raise HostError("pyroute2 is not installed")
        program = [sys.executable, "-I", str(Path(__file__).with_name("gateway.py"))]
        await self._run([*program, str(Path(spec.origin).parents[1]), TAP, *uplink])

    async def refresh(self) -> None:
        """Bring the filter up to date with what names have resolved to, and with the host's addresses."""
        async with self._loading:
            wanted = rules.judge(self._judge.policy, self._judge.granted, own_addresses())
            if wanted != self._loaded:
                with open(os.memfd_create("zeish-rules"), "w") as script:
                    script.write(wanted if self._loaded else rules.FRAME + wanted)
                    script.flush()
                    path = f"/proc/self/fd/{script.fileno()}"
                    await self._run([require("nft", "nftables"), "-f", path], script.fileno())
                self._loaded = wanted

    async def _start_slirp(self) -> None:
        ours, theirs = socket.socketpair()
        self._held.enter_context(ours).setblocking(False)
        with theirs:
            # Its sandbox needs a user namespace, and doesn't enter the one that --userns-path names.
            argv = [*self._as_owner, require("slirp4netns", "slirp4netns"), *_SLIRP]
            # It ends when this closes, since its sandbox can undo the signal that ties it to this process.
            lifeline, held = os.pipe()
            self._held.callback(os.close, held)
            try:
                argv += [f"--ready-fd={theirs.fileno()}", f"--exit-fd={lifeline}", self._net, rules.UPLINK]
                self.slirp = await Process.spawn(argv, _ROOT, [*self._fds, theirs.fileno(), lifeline])
            finally:
                os.close(lifeline)
        async with asyncio.timeout(patience(30)):
            if not await asyncio.get_running_loop().sock_recv(ours, 1):
                await self.slirp.stop()
                raise HostError(f"slirp4netns ended ({_last_words(self.slirp)})")

    async def _run(self, argv: list[str], *fds: int) -> None:
        process = await Process.spawn([*self._enter, *argv], _ROOT, [*self._fds, *fds])
        try:
            async with asyncio.timeout(patience(60)):
                if await asyncio.shield(process.exited):
                    raise HostError(f"{Path(argv[0]).name} failed ({_last_words(process)})")
        finally:
            await process.stop()

    def refusals(self) -> dict[str, float]:
        """What the filter has refused in the last hour, and when. This blocks for one run of nft."""
        argv = [*self._enter, require("nft", "nftables"), "--json", "list", "table", *rules.TABLE.split()]
        try:
            listed = subprocess.run(argv, pass_fds=self._fds, capture_output=True, timeout=patience(5)).stdout
            sets = [item["set"] for item in json.loads(listed)["nftables"] if "set" in item]
        except (OSError, ValueError, subprocess.TimeoutExpired):
            return {}
        elements = [element["elem"] for each in sets for element in each.get("elem", ())]
        elements.sort(key=lambda element: element.get("expires", 0))
        seen = time.time() - rules.REMEMBERED
        return {show(*element["val"]["concat"]): seen + element.get("expires", 0) for element in elements}

    async def stop(self) -> None:
        self._held.close()
        if self.slirp:
            await self.slirp.stop()


def _last_words(process: Process) -> str:
    lines = (line for line in process.output.splitlines() if not line.startswith(("* ", "WARNING")))
    return " ".join(" ".join(lines).replace("^", "").split())[-200:]
