"""Random writes, snapshots, restores, forks, removals and collections, checked against plain bytes."""

import os
import subprocess
import sys
import threading
from random import Random

import pytest
from store_model import DISK, ModelMachine, content_of

from zeish_kernel.store import gc, memory_files, names
from zeish_kernel.store.records import Ref
from zeish_kernel.store.store import MAX_DISK_DEPTH, Store


def exercise(store, scope, seed, steps, *, collect=True):
    random, saved = Random(seed), {}
    machines = [ModelMachine(store)]
    for step in range(steps):
        machine, action = random.choice(machines), random.random()
        machine.write(random)
        if action < 0.45 or not saved:
            saved[f"s{step}"] = machine.content
            node = machine.snapshot(Ref(scope, "name", f"s{step}"))
            assert len(store.layers(node.disk)) <= MAX_DISK_DEPTH + 1
        elif action < 0.6:
            name = random.choice(list(saved))
            machines.append(ModelMachine(store, names.resolve(store, scope, name)))
            assert machines[-1].content == saved[name]
        elif action < 0.68:
            machines.append(ModelMachine(store, store.pin(machine.snapshot().id)))
            assert machines[-1].content == machine.content
        elif action < 0.9:
            name = random.choice(list(saved))
            names.remove(store, scope, name)
            del saved[name]
        elif collect:
            gc.collect(store, thorough=random.random() < 0.3)
        if len(machines) > 3:
            machines.pop(random.randrange(len(machines))).stop()
        machine.check_mapping() if machine in machines else None
    for machine in machines:
        machine.stop()
    assert {entry.names[0] for entry in names.entries(store, scope)} == set(saved)
    for name, expected in saved.items():
        node = names.resolve(store, scope, name)
        assert content_of(store, node) == expected
        store.unpin(node)
    return saved


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in (1, 2))])
def test_the_store_matches_a_plain_model(store, seed):
    for name in exercise(store, "scope", seed, 600):
        names.remove(store, "scope", name)
    gc.collect(store, thorough=True)
    assert not os.listdir(store.files) and not list((store.folder / "flats").glob("*/*"))


@pytest.mark.full
def test_several_users_and_a_collector_share_one_store(store):
    failures = []

    def guarded(work):
        try:
            with Store(store.home) as own:
                work(own)
        except BaseException as error:
            failures.append(error)

    users = [
        threading.Thread(
            target=guarded, args=(lambda own, n=n: exercise(own, f"user{n}", n, 200, collect=False),)
        )
        for n in range(3)
    ]
    loop = (
        "import select, sys\nfrom zeish_kernel.cli import main\n"
        "while not select.select([sys.stdin], [], [], 0.02)[0]: assert main(['gc']) == 0"
    )
    env = {**os.environ, "ZEISH_HOME": str(store.home.path)}
    with subprocess.Popen(
        [sys.executable, "-u", "-c", loop], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env
    ) as collector:
        assert b"Freed" in collector.stdout.read(5)
        for user in users:
            user.start()
        for user in users:
            user.join()
        collector.communicate(b"stop")
    assert not failures and collector.returncode == 0


def test_qemu_reads_our_disk_layers_as_we_do(store, tmp_path):
    machine, random = ModelMachine(store), Random(1)
    for _ in range(30):
        machine.write(random)
        node = machine.snapshot()
    graph = "null"
    for layer in store.layers(node.disk):
        path = store.files / layer.file
        subprocess.run(["qemu-img", "check", "-q", "-f", "qcow2", path], check=True)
        graph = (
            f'{{"driver": "qcow2", "file": {{"driver": "file", "filename": "{path}"}}, "backing": {graph}}}'
        )
    subprocess.run(["qemu-img", "convert", "-O", "raw", f"json:{graph}", tmp_path / "raw"], check=True)
    assert (tmp_path / "raw").read_bytes() == machine.content[1] and len(machine.content[1]) == DISK


def test_the_cache_of_flat_files_is_bounded(store):
    machine, random = ModelMachine(store), Random(2)
    running = []
    for n in range(10):
        machine.write(random)
        running.append(ModelMachine(store, store.pin(machine.snapshot(Ref("scope", "name", f"s{n}")).id)))
    for copy in running:
        copy.stop()
    gc.collect(store)
    files = [path for path in (store.folder / "flats").glob("*/*") if not path.suffix]
    assert len(files) == memory_files.MAX_IDLE
