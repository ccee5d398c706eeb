"""Commands and terminals. Each belongs to the machine and not to a channel, so it goes on in a restored copy."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import math
import os
import select
import signal
import struct
import subprocess
import termios
import threading
import time
from collections import deque
from typing import Any

from zeish_guest.sandboxd import processes
from zeish_guest.sandboxd.calls import Call, Ended, Refused, on_wake, service
from zeish_guest.sandboxd.cgroups import Cgroup
from zeish_guest.wire import SHELL_TAG

_KEPT_OUTPUT = 4 << 20
_KEPT_COMMANDS = 64
_PIECE_COST = 100
_DYING_SECONDS = 5
_LATE_SECONDS, _FILTER_SECONDS = 1, 5
"""How long output is awaited after a command's shell has ended: from any child, and from one whose input has ended."""
_TERMINAL_BUFFER = 128 << 10
_TOO_MANY_VARIABLES = (
    "Linux gives a command at most 128 KiB in one variable, and 2 MiB in all: put the data in a file."
)


def _is_readable(fd: int) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(0))


def _has_read_all(pid: int) -> bool:
    """Whether its input is a pipe that nobody writes to any more."""
    with contextlib.suppress(OSError):
        if os.readlink(path := f"/proc/{pid}/fd/0").startswith("pipe:"):
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
                poller = select.poll()
                poller.register(pipe, select.POLLHUP)
                return bool(poller.poll(0))
    return False


class Command:
    """A process whose output is always drained. The newest of it is kept, and a watcher misses none."""

    def __init__(self, args: dict[str, Any]) -> None:
        self.cwd = processes.locate_folder(args.get("cwd") or ".", args.get("user"))
        shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
        self.argv = args.get("argv") or [shell, "-l", "-c", args["cmd"]]
        self.tag = args.get("tag")
        self.envs = args.get("envs") or {}
        env = {**processes.environment(args.get("user")), **self.envs}
        env["ZEISH_PATH"] = env["PATH"]
        self._cgroup = Cgroup.new("command")
        self._exited = os.eventfd(0, os.EFD_CLOEXEC)
        self.terminal, its_end = None, None
        try:
            if size := args.get("pty"):
                master, its_end = os.openpty()
                self.terminal = open(master, "wb")  # noqa: SIM115  # `_drain` closes it
                self.resize(size)
            self.process = processes.spawn(
                self.argv,
                self._cgroup,
                env=env,
                user=args.get("user"),
                cwd=self.cwd,
                on_exit=lambda code: os.eventfd_write(self._exited, 1),
                stdin=its_end or (subprocess.PIPE if args.get("stdin") else subprocess.DEVNULL),
                stdout=its_end or subprocess.PIPE,
                stderr=its_end or subprocess.PIPE,
            )
        except Exception as error:
            self._cgroup.retire()
            os.close(self._exited)
            if isinstance(error, OSError) and error.errno == errno.E2BIG:
                raise Refused(_TOO_MANY_VARIABLES, "ValueError") from None
            if isinstance(error, FileNotFoundError):
                raise Refused(
                    f"There is no program {self.argv[0]!r}: check its path.", "ValueError"
                ) from None
            raise
        finally:
            if its_end:
                os.close(its_end)
        self.ending: dict[str, Any] | None = None
        self._deadline = time.monotonic() + args["timeout"] if args.get("timeout") else None
        self._timed_out = False
        self._changed = threading.Condition()
        self._pieces: deque[tuple[str, bytes]] = deque()
        self._dropped = self._size = 0
        self._watchers: dict[Call, int] = {}  # the number of the piece that each takes next

    def begin(self) -> None:
        for pid in [pid for pid, other in list(_commands.items()) if other.ending][:-_KEPT_COMMANDS]:
            _commands.pop(pid, None)
        _commands[self.process.pid] = self
        threading.Thread(target=self._drain, args=(self._exited,), daemon=True).start()
        if self._deadline:
            threading.Thread(target=self._expire, args=(self._deadline,), daemon=True).start()

    def kill(self) -> bool:
        """End all that it started, even if its shell has ended. Returns whether that still ran."""
        running = not self.ending
        self._cgroup.kill()
        self._cgroup.wait_until_empty(_DYING_SECONDS)
        return running

    def resize(self, size: dict[str, int]) -> None:
        if not self.terminal or self.terminal.closed:
            raise Refused("That command has no terminal: start one with `pty.create`.", "ValueError")
        fcntl.ioctl(self.terminal, termios.TIOCSWINSZ, struct.pack("4H", size["rows"], size["cols"], 0, 0))

    def _read(self, fd: int) -> bytes:
        """All that waits there. Empty at its end."""
        if not self.terminal:
            return os.read(fd, fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ))
        data = b""
        with contextlib.suppress(OSError):  # a terminal ends with EIO, and gives 4 KiB at a time
            data = os.read(fd, _TERMINAL_BUFFER)
            while data and len(data) < _TERMINAL_BUFFER and _is_readable(fd):
                data += os.read(fd, _TERMINAL_BUFFER)
        return data

    def _expire(self, deadline: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.ending, deadline - time.monotonic())
            self._timed_out = self.process.poll() is None and self.kill()

    def _drain(self, exited: int) -> None:
        process = self.process
        outputs = {"stdout": process.stdout, "stderr": process.stderr, "pty": self.terminal}
        names = {file.fileno(): name for name, file in outputs.items() if file}
        poller = select.poll()
        for fd in (*names, exited):
            poller.register(fd, select.POLLIN)
        exited_at = math.inf
        while names or not self.ending:
            is_late = exited_at < math.inf and not self.ending
            ready = [fd for fd, _ in poller.poll(100 if is_late else None)]
            if exited in ready:
                poller.unregister(exited)
                exited_at = time.monotonic()
            is_over = is_late and not self._awaits_output(time.monotonic() - exited_at)
            # Then one read of each whole pipe has all that was written in time.
            for fd in names.keys() & ({fd for fd, _ in poller.poll(0)} if is_over else ready):
                if not (data := self._read(fd)):
                    poller.unregister(fd)
                    del names[fd]
                elif not self.ending:  # after that, it is from a daemon that the command left
                    self._keep(names[fd], data)
            if is_over or (exited_at < math.inf and not names and not self.ending):
                with self._changed:
                    self.ending = {"exit_code": process.wait(), "timed_out": self._timed_out}
                    self._changed.notify_all()
        os.close(exited)
        self._cgroup.retire()
        for pipe in filter(None, (process.stdin, *outputs.values())):
            with contextlib.suppress(OSError):
                pipe.close()

    def _awaits_output(self, seconds: float) -> bool:
        """Something still has the pipes, so long after the shell's end. A filter will finish, and a daemon won't."""
        return seconds < _LATE_SECONDS or (
            seconds < _FILTER_SECONDS and any(map(_has_read_all, self._cgroup.members()))
        )

    def _keep(self, name: str, data: bytes) -> None:
        with self._changed:
            self._pieces.append((name, data))
            self._size += len(data) + _PIECE_COST
            self._changed.notify_all()
            while self._size > _KEPT_OUTPUT:
                if self._dropped in self._watchers.values():
                    self._changed.wait()
                else:
                    self._size -= len(self._pieces.popleft()[1]) + _PIECE_COST
                    self._dropped += 1

    def attach(self, call: Call, *, replay: bool = True) -> bool:
        """Hold output for a watcher from now on. Returns whether some that it wants is already gone."""
        with self._changed:
            self._watchers[call] = self._dropped + (0 if replay else len(self._pieces))
            return replay and self._dropped > 0

    def follow(self, call: Call, first: dict[str, Any]) -> dict[str, Any]:
        try:
            call.send(first)
            while piece := self._next(call):
                call.send({"stream": piece[0]}, piece[1])
            assert self.ending
            return self.ending
        finally:
            with self._changed:
                del self._watchers[call]
                self._changed.notify_all()

    def _next(self, call: Call) -> tuple[str, bytes] | None:
        with self._changed:
            while (place := self._watchers[call] - self._dropped) >= len(self._pieces):
                if self.ending:
                    return None
                if call.ended:
                    raise Ended
                self._changed.wait(5)
            self._watchers[call] += 1
            if self._size > _KEPT_OUTPUT:
                self._changed.notify_all()
            return self._pieces[place]


_commands: dict[int, Command] = {}


@on_wake
def end_shells(args: dict[str, Any]) -> None:
    """A copy has no terminal for its original's `zeish shell`. What that has started runs on."""
    for command in list(_commands.values()):
        if command.tag == SHELL_TAG and command.terminal and not command.ending:
            with contextlib.suppress(OSError, ValueError):
                if os.tcgetpgrp(command.terminal.fileno()) == command.process.pid:
                    os.kill(command.process.pid, signal.SIGKILL)


def _find(call: Call) -> Command:
    if command := _commands.get(call.args["pid"]):
        return command
    raise Refused(f"No command has the pid {call.args['pid']}: list the commands to see theirs.", "NotFound")


@service("commands.run")
def run(call: Call) -> dict[str, Any]:
    """Sends the pid. Unless `background`, it then sends the output, and how the command ended."""
    command = Command(call.args)
    started = {"pid": command.process.pid}
    if call.args.get("background"):
        command.begin()
        return started
    command.attach(call)
    command.begin()
    return command.follow(call, started)


@service("commands.watch")
def watch(call: Call) -> dict[str, Any]:
    command = _find(call)
    if not (replay := call.args.get("replay", True)) and command.ending:
        raise Refused(f"The command with the pid {command.process.pid} has ended.", "NotFound")
    return command.follow(call, {"pid": command.process.pid, "dropped": command.attach(call, replay=replay)})


@service("commands.stdin")
def feed(call: Call) -> dict[str, Any]:
    command = _find(call)
    pipe = command.terminal or command.process.stdin
    if command.terminal and call.args.get("close"):
        raise Refused("A terminal's input can't be closed: send Ctrl-D, the byte 4.", "ValueError")
    if call.blobs and (not pipe or pipe.closed or command.ending):
        raise Refused("That command takes no more input: start one with `stdin=True`.", "ValueError")
    if pipe and not pipe.closed:
        pipe.writelines(call.blobs)
        pipe.flush()
        if call.args.get("close"):
            pipe.close()
    return {}


@service("commands.kill")
def kill(call: Call) -> dict[str, Any]:
    command = _commands.get(call.args["pid"])
    return {"done": bool(command and command.kill())}


@service("commands.signal")
def send_signal(call: Call) -> dict[str, Any]:
    command = _commands.get(call.args["pid"])
    if not command or command.ending:
        return {"done": False}
    with contextlib.suppress(ProcessLookupError):
        os.killpg(command.process.pid, call.args["signal"])
    return {}


@service("commands.resize")
def resize(call: Call) -> dict[str, Any]:
    _find(call).resize(call.args)
    return {}


@service("commands.list")
def running(call: Call) -> dict[str, Any]:
    return {
        "items": [
            {
                "pid": pid,
                "cmd": one.argv[0],
                "args": one.argv[1:],
                "envs": one.envs,
                "cwd": one.cwd,
                "tag": one.tag,
            }
            for pid, one in list(_commands.items())
            if not one.ending
        ]
    }
