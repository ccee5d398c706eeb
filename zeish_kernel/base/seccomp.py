"""Assembles system call filters, as classic BPF for x86-64."""

import errno
import struct
from collections.abc import Iterable

Instruction = tuple[int, int, int, int]

EQUAL, ANY_BIT = 0x15, 0x45
_LOAD, _AT_LEAST, _RETURN = 0x20, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_X86_64, _X32_BIT = 0xC000003E, 0x40000000


def answer(error: int) -> Instruction:
    """The call isn't made, and fails with this errno. With 0 it seems to succeed."""
    return _RETURN, 0, 0, 0x00050000 | error


ALLOW: Instruction = (_RETURN, 0, 0, 0x7FFF0000)
ABSENT = answer(errno.ENOSYS)
ONLY_IF_TRACED: Instruction = (_RETURN, 0, 0, 0x7FF00000)
"""Absent, except while a tracer lets the call through."""


def by_number(calls: Iterable[int], action: Instruction) -> list[Instruction]:
    return [instruction for call in calls for instruction in ((EQUAL, 0, 1, call), action)]


def by_argument(
    call: int, index: int, test: int, value: int, yes: Instruction, no: Instruction | None = None
) -> list[Instruction]:
    """Tests an argument's low 32 bits. Without `no`, the next rules decide."""
    body = [(_LOAD, 0, 0, _ARGUMENTS + 8 * index), (test, 0, 1, value), yes, no or (_LOAD, 0, 0, _NUMBER)]
    return [(EQUAL, 0, len(body), call), *body]


def assemble(rules: Iterable[Instruction]) -> bytes:
    """A filter that allows what no rule matches. The calls of i386 and x32 have other numbers, and are absent."""
    code = [(_LOAD, 0, 0, _ARCHITECTURE), (EQUAL, 1, 0, _X86_64), ABSENT]
    code += [(_LOAD, 0, 0, _NUMBER), (_AT_LEAST, 0, 1, _X32_BIT), ABSENT]
    return b"".join(struct.pack("<HBBI", *instruction) for instruction in [*code, *rules, ALLOW])
