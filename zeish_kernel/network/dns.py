"""Just enough DNS to answer a guest's question about a name's addresses. No packet of its is passed on."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from zeish_kernel.base.addresses import Address

OK, FAILED, NO_SUCH_NAME = 0, 2, 3
_VERSIONS = {1: 4, 28: 6}
_MAX_ANSWERS = 8  # with the longest name, these still fit 512 bytes
_SECONDS = 10


@dataclass(frozen=True)
class Question:
    name: str
    kind: int
    packet: bytes
    """The query, up to the end of its question."""

    @classmethod
    def parse(cls, packet: bytes) -> Question | None:
        if len(packet) < 17 or packet[2] & 0xF8 or packet[4:6] != b"\0\1":
            return None
        labels, at = [], 12
        while at < min(len(packet), 267) and 0 < packet[at] < 64:
            labels.append(packet[at + 1 : at + 1 + packet[at]])
            at += 1 + packet[at]
        if at + 5 > len(packet) or packet[at] or any(b"." in label for label in labels):
            return None
        name = b".".join(labels).lower().decode("latin-1")
        return cls(name, int.from_bytes(packet[at + 1 : at + 3]), packet[: at + 5])

    @property
    def wants_addresses(self) -> bool:
        return self.kind in _VERSIONS

    def answer(self, code: int, addresses: Sequence[Address] = ()) -> bytes:
        fitting = [ip.packed for ip in addresses if ip.version == _VERSIONS.get(self.kind)][:_MAX_ANSWERS]
        head = self.packet[:2] + struct.pack("!5H", 0x8180 | code, 1, len(fitting), 0, 0)
        records = (struct.pack("!HHHIH", 0xC00C, self.kind, 1, _SECONDS, len(ip)) + ip for ip in fitting)
        return b"".join([head, self.packet[12:], *records])
