"""How long a command may be. The SDK checks before it sends one, and the host for any other client."""

from zeish_kernel.api.exceptions import InvalidArgumentException

MOST_CHARACTERS = 100_000
MOST_BYTES = (128 << 10) - 1
"""All that Linux takes as one argument."""


def check(cmd: object) -> None:
    if not isinstance(cmd, str):
        return
    if len(cmd) > MOST_CHARACTERS:
        excess = f"{len(cmd):,} characters, and the limit is {MOST_CHARACTERS:,}"
    elif (size := len(cmd.encode(errors="replace"))) > MOST_BYTES:
        excess = f"{size:,} bytes of UTF-8, and the limit is {MOST_BYTES:,}"
    else:
        return
    raise InvalidArgumentException(
        f"The command has {excess}", "write it to a file with `files.write`, and run that file"
    )
