"""Ways to damage a stored file, as a bad disk or a careless tool would."""

import os
from contextlib import contextmanager


@contextmanager
def _opened(path):
    """The times are put back afterwards, so that only the ctime gives the change away."""
    before = path.stat()
    path.chmod(0o600)
    with path.open("r+b", buffering=0) as file:
        yield file
    path.chmod(before.st_mode)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flip(path, at=None):
    """Change three bytes, by default in the middle. Doing it again mends the file."""
    at = path.stat().st_size // 2 if at is None else at
    with _opened(path) as file:
        os.pwrite(file.fileno(), bytes(byte ^ 0x55 for byte in os.pread(file.fileno(), 3, at)), at)


def cut(path):
    with _opened(path) as file:
        file.truncate(path.stat().st_size // 2)


def remove(path):
    path.unlink()


def top_layer(store, node, kind):
    return store.files / store.layers(getattr(node, kind))[-1].file
