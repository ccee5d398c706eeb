"""Runs a program that can open only the files that it is given, with no namespace and no privilege.

The command that `command` returns runs this file by itself, so it imports nothing of ours.
"""

import os
import sys

_OLDEST = 3
"""Before this version of Landlock, which came with Linux 6.2, any file could be truncated."""
SYSTEM = (
    "/usr/bin",
    "/usr/lib",
    "/usr/lib64",
    "/usr/share",
    "/bin",
    "/lib",
    "/lib64",
    "/nix/store",
    "/etc/ld.so.cache",
)
"""The host's programs and libraries."""
DEVICES = ("/dev/null", "/dev/zero", "/dev/urandom")

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _CAPSET, _PRCTL = 444, 445, 446, 126, 157
_ASK_VERSION, _PATH_BENEATH = 1, 1
_NO_NEW_PRIVS, _SET_SECCOMP, _FILTER, _CAPABILITIES_3 = 38, 22, 2, 0x20080522
_EXECUTE, _WRITE, _READ, _LIST, _REMOVE, _MAKE_FILE, _MAKE_SOCKET, _TRUNCATE = (
    1 << bit for bit in (0, 1, 2, 3, 5, 8, 9, 14)
)
_ALL = (1 << 15) - 1
_OF_A_FILE = _EXECUTE | _WRITE | _READ | _TRUNCATE
_RIGHTS = {
    "read": _EXECUTE | _READ | _LIST,
    "write": _READ | _LIST | _WRITE | _TRUNCATE | _REMOVE | _MAKE_FILE | _MAKE_SOCKET,
}
_SCOPES_FROM, _ABSTRACT_SOCKETS_AND_SIGNALS = 6, 3


def command(*, read: "list[str]", write: "list[str]", seccomp: bytes) -> "list[str]":
    """What goes before the program's own words. It also gets `SYSTEM` and `DEVICES`, and this system call filter."""
    rules = [
        *(f"read:{path}" for path in (*SYSTEM, *read)),
        *(f"write:{path}" for path in (*DEVICES, *write)),
    ]
    python = [sys.executable]
    if libraries := os.environ.get("LD_LIBRARY_PATH"):  # as a cluster's Python may need
        python = ["env", f"LD_LIBRARY_PATH={libraries}", *python]
    return [*python, "-IS", __file__, seccomp.hex(), *rules, "--"]


def program_files(program: str) -> "list[str]":
    """Those of a VMM that may be installed outside `SYSTEM`."""
    real = os.path.realpath(program)
    prefix = os.path.dirname(os.path.dirname(real))
    own = [real, f"{prefix}/lib", f"{prefix}/share/qemu"] if os.path.isdir(f"{prefix}/share/qemu") else []
    return [path for path in (program, *own) if not f"{path}/".startswith(tuple(f"{top}/" for top in SYSTEM))]


def is_usable() -> bool:
    return version() >= _OLDEST


def version() -> int:
    """0 if this Linux has none."""
    try:
        return _call(_CREATE_RULESET, 0, 0, _ASK_VERSION)
    except OSError:
        return 0


def _call(*arguments: object) -> int:
    import ctypes

    words = (ctypes.c_long(word) if isinstance(word, int) else word for word in arguments)
    if (result := int(ctypes.CDLL(None, use_errno=True).syscall(*words))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _main(seccomp: str, *words: str) -> None:
    import ctypes
    import signal
    import struct

    end = words.index("--")
    handled = struct.pack("3Q", _ALL, 0, _ABSTRACT_SOCKETS_AND_SIGNALS if version() >= _SCOPES_FROM else 0)
    rules = _call(_CREATE_RULESET, handled, len(handled), 0)
    for word in words[:end]:
        kind, _, path = word.partition(":")
        if os.path.exists(path):
            rights = _RIGHTS[kind] & (_ALL if os.path.isdir(path) else _OF_A_FILE)
            _call(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, os.open(path, os.O_PATH)), 0)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the program would inherit that
        signal.signal(number, signal.SIG_DFL)
    _call(_PRCTL, _NO_NEW_PRIVS, 1, 0, 0, 0)
    _call(_CAPSET, struct.pack("Ii", _CAPABILITIES_3, 0), bytes(24))
    _call(_RESTRICT_SELF, rules, 0)
    code = ctypes.create_string_buffer(bytes.fromhex(seccomp))
    _call(_PRCTL, _SET_SECCOMP, _FILTER, struct.pack("HP", len(code) // 8, ctypes.addressof(code)), 0, 0)
    os.environ.pop("LD_LIBRARY_PATH", None)
    os.execv(words[end + 1], words[end + 1 :])


if __name__ == "__main__":
    _main(*sys.argv[1:])
