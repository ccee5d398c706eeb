"""Runs one store operation again and again, SIGKILLed one step later each time, and checks what is left.

A step is a call of the operating system or of SQLite. This is a program, since it forks.
"""

import os
import shutil
import signal
import sqlite3
import sys
from pathlib import Path
from random import Random

from store_model import ModelMachine, content_of

from zeish_kernel.base.home import Home
from zeish_kernel.store import gc, names
from zeish_kernel.store.records import Ref
from zeish_kernel.store.store import Store

gc.RESERVE = 4096
CHANGING = {
    "rename",
    "unlink",
    "link",
    "pwrite",
    "ftruncate",
    "fsync",
    "copy_file_range",
    "rmdir",
    "chmod",
    "flock",
}


def build(home):
    with Store(home) as store:
        machine, random, saved = ModelMachine(store), Random(7), {}
        for name in "abcdefghijk":
            for _ in range(6 if name == "a" else 1):
                machine.write(random)
            machine.snapshot(Ref("scope", "name", name))
            saved[name] = machine.content
        machine.stop()
        content_of(store, names.resolve(store, "scope", "i"))
        for name in "cdk":
            names.remove(store, "scope", name)
            del saved[name]
        store.sync()
        store.db.connection.close()
    return saved


def prepare(store, operation):
    """Returns the operation, and the content of what it would publish."""
    if operation == "snapshot":
        machine = ModelMachine(store, names.resolve(store, "scope", "j"))
        machine.write(Random(3))
        return lambda: (machine.snapshot(Ref("scope", "name", "new")), store.sync()), machine.content
    return {
        "restore": lambda: ModelMachine(store, names.resolve(store, "scope", "j")),
        "remove": lambda: (names.remove(store, "scope", "f"), store.sync()),
        "gc": lambda: gc.collect(store, thorough=True),
    }[operation], None


def die_at(step):
    def watch(frame, event, function):
        nonlocal step
        if event == "c_call" and (
            function.__name__ in CHANGING
            or isinstance(getattr(function, "__self__", None), sqlite3.Connection)
        ):
            step -= 1
            if not step:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)


def check(home, saved, optional):
    with Store(home) as store:
        for _ in ("as it was left", "after a collection"):
            listed = {entry.names[0] for entry in names.entries(store, "scope")}
            assert set(saved) - {optional} <= listed <= set(saved), listed
            for name in sorted(listed, reverse=True):
                node = names.resolve(store, "scope", name)
                assert content_of(store, node) == saved[name], name
                store.unpin(node)
            gc.collect(store, thorough=True)
        assert set(os.listdir(store.files)) == {
            row[0] for row in store.db.connection.execute("SELECT file FROM layers")
        }
        assert set(os.listdir(store.owners)) == {".lock", store.owner}
        store.db.connection.close()


def main(folder, operation):
    pristine, work = Path(folder, "pristine"), Path(folder, "work")
    saved = build(Home(pristine))
    shutil.copytree(pristine, work)
    with Store(Home(work)) as store:
        if published := prepare(store, operation)[1]:
            saved["new"] = published
        store.db.connection.close()
    for step in range(1, 10_000):
        shutil.rmtree(work)
        shutil.copytree(pristine, work)
        if not (child := os.fork()):
            act, _ = prepare(Store(Home(work)), operation)
            die_at(step)
            act()
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        check(Home(work), saved, {"snapshot": "new", "remove": "f"}.get(operation))
        if not status:
            return print(step - 1)


main(*sys.argv[1:])
