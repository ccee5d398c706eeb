"""Clears a node after a node agent has died. Ray kills a dead driver's workers, so they can't do it themselves."""

from __future__ import annotations

import shutil
import subprocess
import sys
from pathlib import Path
from typing import IO

from zeish_kernel.base.home import Home
from zeish_kernel.base.locks import abandoned
from zeish_kernel.base.programs import require
from zeish_kernel.cluster import permits
from zeish_kernel.kernel import handover
from zeish_kernel.store import gc, scopes
from zeish_kernel.store.store import Store


def agents(home: Home) -> Path:
    """Holds a folder of permits for each node agent."""
    return home.folder("cluster")


def start(home: Home) -> IO[bytes]:
    """Start a clean-up process, out of Ray's reach. It is an idle shell until the returned file is closed."""
    waiting = [require("setsid", "util-linux"), "--fork", "sh", "-c", 'read -r _; exec "$@"', "zeish-cleanup"]
    process = subprocess.Popen(
        [*waiting, sys.executable, "-P", "-m", "zeish_kernel.cluster.cleanup", str(home.path)],
        cwd="/",
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
    )
    process.wait()
    assert process.stdin
    return process.stdin


def tidy(store: Store) -> None:
    for folder in abandoned(agents(store.home)):
        for permit in list(folder.iterdir()):
            permits.revoke(store, permit)
        shutil.rmtree(folder, ignore_errors=True)
    handover.sweep(store)
    for scope in scopes.listing(store):
        if scope.id.startswith(permits.KEPT):
            gc.evict(store, scope.id, gc.Budget(0, 0))
    gc.collect(store)


if __name__ == "__main__":
    home = Home(sys.argv[1])
    if home.path.is_dir():
        with Store(home) as last:
            tidy(last)
