"""Faults of the host's disk. Each lasts for a `with` block, and is then put right as a user would."""

import contextlib
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import damage

from zeish_kernel.store import memory_files

_damaged_caches = {}


def zeish(*words):
    done = subprocess.run([sys.executable, "-m", "zeish_kernel", *words], capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done


@contextmanager
def full_disk(store, random):
    if random.random() < 0.6:  # as on a disk that has been full for a while
        store.release_reserve()
    filler = store.home.path.parent / "filler"
    with filler.open("wb") as file:
        for step in (1 << 28, 1 << 22, 1 << 16, 1 << 12):
            with contextlib.suppress(OSError):
                while True:
                    os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, step)
    yield
    filler.unlink()


@contextmanager
def damaged_layer(store, random):
    """The file gets a damaged copy in its place. A machine that is running on it keeps the one that it has."""
    query = "SELECT file FROM layers WHERE bytes < 64 << 20 ORDER BY rowid DESC LIMIT 30"
    good, bad = store.scratch(), store.scratch()
    with store.reading():
        path = store.files / random.choice(store.db.connection.execute(query))[0]
        os.link(path, good)
    shutil.copy(good, bad)
    harm = random.choice([damage.flip, damage.cut, damage.remove])
    bad.replace(path)
    with contextlib.suppress(FileNotFoundError):
        harm(path)
    yield
    good.replace(path)


@contextmanager
def damaged_memory_files(store, random):
    for layer in memory_files.layers(store):
        with contextlib.suppress(FileNotFoundError):
            if (path := memory_files.cached_path(store, layer)).stat().st_nlink == 1:
                damage.flip(path, random.randrange(1 << 20, 200 << 20))
                _damaged_caches[path] = path.stat().st_ctime_ns
    yield


def remove_unused_caches():
    """A cached file's damage is found at its next use. These have had none since, so it is still there."""
    for path, damaged in _damaged_caches.items():
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_ctime_ns == damaged:
                path.unlink()


@contextmanager
def lost_database(store, random):
    store.sync()
    os.truncate(store.db.path, 0) if random.random() < 0.5 else store.db.path.unlink()
    yield
    repaired = zeish("check", "--repair")
    assert repaired.returncode == 0, repaired.stdout + repaired.stderr
    shutil.rmtree(store.home.path / "damaged")


FAULTS = (full_disk, damaged_layer, damaged_memory_files, lost_database)
