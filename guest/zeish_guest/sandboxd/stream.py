"""The byte stream under the link: a vsock connection, or a virtio serial port."""

from __future__ import annotations

import contextlib
import glob
import os
import socket
import time

import zmq

VSOCK_PORT = 1024
_PAGE = 4096


class Stream:
    def __init__(self, poller: zmq.Poller) -> None:
        self._poller = poller
        self.fd = -1
        self.unsent = memoryview(b"")
        self.listener: socket.socket | None = None
        self._watching_output = False
        self._space = memoryview(bytearray(64 * _PAGE))
        self._pages = [self._space[at : at + _PAGE] for at in range(0, len(self._space), _PAGE)]
        with open("/proc/cmdline") as command_line:
            vsock = "zeish.link=vsock" in command_line.read()
        if vsock:
            self.listener = socket.socket(socket.AF_VSOCK)
            self.listener.bind((socket.VMADDR_CID_ANY, VSOCK_PORT))
            self.listener.listen(16)
            self.listener.setblocking(False)
            poller.register(self.listener.fileno(), zmq.POLLIN)
        else:
            while not (ports := glob.glob("/dev/vport*p1")):
                time.sleep(0.02)
            self._adopt(os.open(ports[0], os.O_RDWR))

    def accept(self) -> bool:
        """Take the host's newest connection in place of the last."""
        assert self.listener
        try:
            connection, _ = self.listener.accept()
        except OSError:
            return False
        self._drop()
        self._adopt(connection.detach())
        return True

    def _adopt(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self.fd = fd
        self._poller.register(fd, zmq.POLLIN)

    def _drop(self) -> None:
        if self.fd >= 0:
            self._poller.unregister(self.fd)
            os.close(self.fd)
        self.fd, self.unsent, self._watching_output = -1, memoryview(b""), False

    def read(self) -> memoryview:
        """What has arrived, perhaps nothing. The next call overwrites it."""
        size = 0
        try:
            size = os.readv(self.fd, self._pages[:1])
            if size == _PAGE:  # a serial port gives one page for each buffer
                size += os.readv(self.fd, self._pages[1:])
        except BlockingIOError:
            return self._space[:size]
        except OSError:
            pass
        if not size:
            if self.listener:
                self._drop()
            else:
                time.sleep(0.005)  # the port reads as ended until QEMU has said that the host is there
        return self._space[:size]

    def flush(self) -> bool:
        """Write what fits of `unsent`. Returns whether the stream can take more."""
        try:
            with contextlib.suppress(BlockingIOError):
                while self.unsent:
                    self.unsent = self.unsent[os.write(self.fd, self.unsent) :]
        except OSError:
            if self.listener:
                self._drop()
        if self.fd >= 0 and bool(self.unsent) != self._watching_output:
            self._watching_output = bool(self.unsent)
            self._poller.register(self.fd, zmq.POLLIN | (zmq.POLLOUT if self.unsent else 0))
        return self.fd >= 0 and not self.unsent
