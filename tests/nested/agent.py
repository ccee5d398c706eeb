"""PID 1 of the nested host. It runs one command at a time for whoever holds the virtio port.

Both ways the port carries one JSON object a line. Replies repeat the request's `id`.
"""

import base64
import contextlib
import json
import os
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path
from typing import Any

TESTER = {"user": 1000, "group": 1000, "extra_groups": [36, 37, 38]}


class Command(threading.Thread):
    def __init__(self, port: int, request: dict[str, Any]) -> None:
        super().__init__(daemon=True)
        self.port = port
        self.id = request["id"]
        self.process = subprocess.Popen(
            ["/usr/bin/env", *request["argv"]],
            cwd=request["checkout"],
            env=request["env"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            **({} if request["root"] else TESTER),
        )

    def run(self) -> None:
        pump = threading.Thread(target=self.pump, daemon=True)
        pump.start()
        # As PID 1 this process inherits every orphan, and tests check that dead processes are gone.
        while (ended := os.wait())[0] != self.process.pid:
            pass
        self.process.returncode = os.waitstatus_to_exitcode(ended[1])
        self.end()
        with contextlib.suppress(ChildProcessError):
            while os.wait():
                pass
        pump.join()
        self.send(status=self.process.returncode)

    def pump(self) -> None:
        while chunk := self.process.stdout.read1(1 << 14):
            self.send(output=base64.b64encode(chunk).decode())

    def send(self, **fields: object) -> None:
        line = b"\n" + json.dumps({"id": self.id, **fields}).encode() + b"\n"
        while line:
            line = line[os.write(self.port, line) :]

    def end(self) -> None:
        """Kill all that the command left in the nested host, so that the next one starts clean."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)


def unpack(request: dict[str, Any]) -> None:
    checkout = Path(request["checkout"])
    checkout.mkdir(parents=True, exist_ok=True)
    for name in request["names"]:
        shutil.rmtree(checkout / name, ignore_errors=True)
    subprocess.run(["/usr/bin/tar", "x", "-C", checkout], input=base64.b64decode(request["tar"]), check=True)


def main() -> None:
    if os.getpid() != 1:
        raise SystemExit("This is the nested host's init. It kills every process, so it runs nowhere else.")
    port = os.open(next(Path("/dev").glob("vport*")), os.O_RDWR)
    lines = open(port, "rb", buffering=1 << 16)  # noqa: SIM115
    command = None
    while True:
        line = lines.readline()
        if command:
            command.end()
        if not line:
            # The port reads as ended for as long as no client is connected.
            time.sleep(0.2)
            continue
        try:
            request = json.loads(line)
        except ValueError:
            continue  # The end of a request whose client went away.
        if command:
            command.join()
        unpack(request)
        command = Command(port, request)
        command.start()


if __name__ == "__main__":
    main()
