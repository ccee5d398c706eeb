"""What a machine should hold, and the code that changes and reads it there."""

import zlib
from dataclasses import dataclass, replace

SLOTS = "abcd"
_REPEATS = 20_000

READ = """(lambda os, zlib: (
    {name[2:]: zlib.crc32(value) for name, value in list(globals().items()) if name.startswith('v_')},
    {name[5:]: [
        zlib.crc32((os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED), file.read(), file.close())[1])
        for file in [open('/root/' + name, 'rb')]
    ][0] for name in os.listdir('/root') if name.startswith('walk_')},
))(__import__('os'), __import__('zlib'))"""
"""An expression for the state, which needs no variable and reads each file from the disk."""


def _data(number):
    return b"%8d" % number * _REPEATS


@dataclass(frozen=True)
class State:
    """Each slot's CRC."""

    variables: dict
    files: dict

    def without_variables(self):
        return replace(self, variables={})

    def set_variable(self, slot, number):
        """Returns the code, and the state after it."""
        code = f"v_{slot} = b'%8d' % {number} * {_REPEATS}"
        return code, replace(self, variables={**self.variables, slot: zlib.crc32(_data(number))})

    def write_file(self, slot, number):
        write = f"file.write(b'%8d' % {number} * {_REPEATS})"
        code = f"import os\nwith open('/root/walk_{slot}', 'wb', 0) as file: {write}\nos.sync()"
        return code, replace(self, files={**self.files, slot: zlib.crc32(_data(number))})

    def change(self, random, *, files):
        return (self.write_file if files else self.set_variable)(
            random.choice(SLOTS), random.randrange(10**8)
        )


EMPTY = State({}, {})
KILL_PYTHON = "import os; os.kill(os.getpid(), 9)"


class Refused(Exception):
    """An operation gave an error. The walk then requires that a fault was present, and that nothing changed."""
