"""A QMP client on an inherited socket. It stands in for qemu.qmp, whose import would slow every start."""

import asyncio
import json
import socket
from collections import deque
from typing import Any

from zeish_kernel.base.deadlines import patience
from zeish_kernel.errors import MachineError

_MAX_LINE = 1 << 20


class Qmp:
    """The monitor of QEMU or qemu-storage-daemon, for one caller at a time."""

    def __init__(self) -> None:
        self._socket, self.far_end = socket.socketpair()
        self._socket.setblocking(False)
        self._buffer = b""
        self._events: deque[dict[str, Any]] = deque(maxlen=256)
        self._serial = 0

    @property
    def chardev(self) -> str:
        """The value of the program's `-chardev` option. Its process must inherit `far_end`."""
        return f"socket,id=qmp,fd={self.far_end.fileno()}"

    async def greet(self) -> None:
        """Call once the process has been started."""
        self.far_end.close()
        await self.execute("qmp_capabilities")

    async def execute(self, command: str, arguments: dict[str, Any] | None = None, *, fd: int = -1) -> Any:
        self._serial += 1
        line = json.dumps({"execute": command, "arguments": arguments or {}, "id": self._serial}).encode()
        try:
            async with asyncio.timeout(patience(60)):
                if fd >= 0:
                    socket.send_fds(self._socket, [line], [fd])
                else:
                    await asyncio.get_running_loop().sock_sendall(self._socket, line)
                while (reply := await self._read()).get("id") != self._serial:
                    pass
        except OSError as error:
            raise MachineError(f"QEMU didn't answer `{command}` ({error or 'timed out'}).") from error
        if "error" in reply:
            raise MachineError(f"QEMU refused `{command}`: {reply['error'].get('desc')}.")
        return reply["return"]

    async def event(self, *names: str) -> dict[str, Any]:
        """The data of the next event that has one of these names."""
        while True:
            while self._events:
                event = self._events.popleft()
                if event["event"] in names:
                    return dict(event.get("data", {}))
            await self._read()

    async def _read(self) -> dict[str, Any]:
        while b"\n" not in self._buffer:
            try:
                data = await asyncio.get_running_loop().sock_recv(self._socket, 1 << 16)
            except ConnectionError:
                data = b""
            if not data or len(self._buffer) > _MAX_LINE:
                raise MachineError("QEMU closed its monitor.")
            self._buffer += data
        line, self._buffer = self._buffer.split(b"\n", 1)
        message: dict[str, Any] = json.loads(line)
        if "event" in message:
            self._events.append(message)
        return message

    def close(self) -> None:
        self._socket.close()
        self.far_end.close()
