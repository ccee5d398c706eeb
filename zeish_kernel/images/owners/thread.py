"""A traced thread that has stopped: its registers, its memory, and the files that its paths lead to."""

import ctypes
import errno
import os
import re

from zeish_kernel.images.owners.identity import Identity

AT_FDCWD = -100
CONTINUE, TO_EXIT, EVENT_MESSAGE, SEIZE, LISTEN = 7, 24, 0x4201, 0x4206, 0x4208
_GET_REGISTERS, _SET_REGISTERS = 12, 13
_RESULT, _NUMBER = 10, 15
_ARGUMENTS = (14, 13, 12, 7, 9, 8)
_OPENAT2, _RESOLVE_IN_ROOT, _PATH_MAX = 437, 0x10, 4096
_OWN_DESCRIPTOR = re.compile(rb"/(?:dev|proc/self|proc/thread-self)/fd/(\d+)(?:/(.*))?", re.DOTALL)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = [ctypes.c_long] * 4
_libc.process_vm_readv.argtypes = _libc.process_vm_writev.argtypes = [ctypes.c_long] * 6
_buffer = ctypes.create_string_buffer(1 << 18)
_vectors = (ctypes.c_long * 4)(ctypes.addressof(_buffer))
_LOCAL = ctypes.addressof(_vectors)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def signed(argument: int) -> int:
    return ctypes.c_int(argument).value


class Thread:
    def __init__(self, id: int, identity: Identity) -> None:
        self.id = id
        self.identity = identity
        self._registers = (ctypes.c_long * 27)()
        self._replaced: dict[int, int] = {}

    def trace(self, request: int, data: int = 0) -> None:
        _checked(_libc.ptrace(request, self.id, 0, data))

    def event_message(self) -> int:
        message = ctypes.c_long()
        self.trace(EVENT_MESSAGE, ctypes.addressof(message))
        return message.value

    def call(self) -> tuple[int, list[int]]:
        """The number and the arguments of the call that it is about to make."""
        self.trace(_GET_REGISTERS, ctypes.addressof(self._registers))
        values = self._registers[:]
        return values[_NUMBER], [values[index] for index in _ARGUMENTS]

    def result(self) -> int:
        self.trace(_GET_REGISTERS, ctypes.addressof(self._registers))
        if self._replaced:
            self._set(self._replaced)
            self._replaced = {}
        return int(self._registers[_RESULT])

    def answer(self, result: int) -> None:
        """Skip the call."""
        self._set({_NUMBER: -1, _RESULT: result})

    def replace_arguments(self, first: int, *values: int) -> None:
        """`result` puts the old ones back, since a program counts on finding them in their registers."""
        new = dict(zip(_ARGUMENTS[first:], values, strict=False))
        self._replaced = {index: self._registers[index] for index in new}
        self._set(new)

    def _set(self, registers: dict[int, int]) -> None:
        for index, value in registers.items():
            self._registers[index] = value
        self.trace(_SET_REGISTERS, ctypes.addressof(self._registers))

    def read(self, address: int, size: int) -> bytes:
        """Zeros stand for what lies past the end of its memory."""
        _vectors[1:] = [size, address, size]
        count = _checked(_libc.process_vm_readv(self.id, _LOCAL, 1, _LOCAL + 16, 1, 0))
        return ctypes.string_at(_buffer, count).ljust(size, b"\0")

    def write(self, address: int, data: bytes) -> None:
        _buffer.raw = data
        _vectors[1:] = [len(data), address, len(data)]
        _checked(_libc.process_vm_writev(self.id, _LOCAL, 1, _LOCAL + 16, 1, 0))

    def text(self, address: int, most: int = _PATH_MAX) -> bytes:
        return self.read(address, most).partition(b"\0")[0]

    def find(self, folder: int, path: bytes = b"", *, follow: bool = True) -> os.stat_result:
        """What a path leads to, from one of its descriptors. No link leads out of its root."""
        if follow and (own := _OWN_DESCRIPTOR.fullmatch(path)):
            folder, path = int(own[1]), own[2] or b""
        if not path.startswith(b"/"):
            start = f"/proc/{self.id}/{'cwd' if folder == AT_FDCWD else f'fd/{folder}'}"
            if not path:
                return os.stat(start)
            path = os.readlink(start.encode()) + b"/" + path
        how = (ctypes.c_long * 3)(os.O_PATH | (0 if follow else os.O_NOFOLLOW), 0, _RESOLVE_IN_ROOT)
        root = os.open(f"/proc/{self.id}/root", os.O_PATH)
        try:
            # Any rename on the host may make it give up at a `..`.
            while (fd := _libc.syscall(_OPENAT2, root, path, how, ctypes.c_size_t(24))) < 0:
                if ctypes.get_errno() != errno.EAGAIN:
                    _checked(fd)
        finally:
            os.close(root)
        try:
            return os.fstat(fd)
        finally:
            os.close(fd)

    def look(self, folder: int, path: bytes = b"", *, follow: bool = True) -> os.stat_result | None:
        """Like `find`, where the kernel itself will tell the thread what is wrong with the path."""
        try:
            return self.find(folder, path, follow=follow)
        except OSError:
            return None


def status(id: int | str) -> dict[str, list[str]]:
    """The fields of a thread's status file."""
    with open(f"/proc/{id}/status", errors="replace", newline="\n") as file:
        return {name: value.split() for name, _, value in (line.partition(":") for line in file)}
