"""What a fork on Ray costs beside a local one: the bytes moved, and the time for each item.

    python benchmarks/cluster.py [--items 16] [--rounds 3] [--json FILE]

It starts two Ray nodes on this host, in a network namespace with only loopback. So the figures show the
cost of the machinery, and nothing of a network. The nodes are given the image beforehand.
"""

import argparse
import asyncio
import json
import os
import pickle
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests" / "cluster"))

from ray_cluster import Cluster, seed

from zeish_kernel import magics, settings
from zeish_kernel.base import drivers
from zeish_kernel.base.home import Home
from zeish_kernel.base.sizes import format_size
from zeish_kernel.cluster import placement
from zeish_kernel.fork import pool
from zeish_kernel.fork.clone import Task
from zeish_kernel.images import catalog
from zeish_kernel.kernel.owner import Turn
from zeish_kernel.kernel.session import Session
from zeish_kernel.machine import choice
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.store import Store

NODES = ("head", "other")
DATA = 64 << 20
TARGET = 1.3
SETTINGS = {"memory": "2G", "vcpus": 1, "workspace": "none", "autosnapshot": "off", "network": "none"}


async def fork(session, node, place, items):
    """Seconds from asking to the last clone's end, and the bytes sent. Both places run as many at once."""
    tasks = [Task(n, "len(data)", "item", pickle.dumps(n), wants_value=False) for n in range(items)]
    began = time.monotonic()
    async with placement.runner_on(place, session.runtime, session.workspace, node) as runner:
        outcomes = await pool.run_all(session.runtime.allowance, node, runner, tasks, jobs=len(NODES))
    seconds = time.monotonic() - began
    assert [o.execution.text for o in outcomes] == [str(DATA)] * items, [o.execution.error for o in outcomes]
    return seconds, getattr(runner, "moved", 0)


async def snapshot_after(session, code):
    assert not (await session.default.run(code)).error
    return await session.snapshot(Turn.WAIT, [])


async def measure(items, rounds):
    with Store(Home(), lazy=True) as store:
        chosen = settings.load(store.folder, arguments=SETTINGS)
        session = Session(
            Runtime(store, chosen, store.folder), magics.Magics(), scope=f"benchmark-{os.getpid()}"
        )
        try:
            await session.start()
            node = await snapshot_after(session, f"import os; data = os.urandom({DATA})")
            chains = [await store.call(store.layers, head) for head in (node.memory, node.disk)]
            stored = sum(layer.bytes for chain in chains for layer in chain)
            first_seconds, first_bytes = await fork(session, node, "ray", items)
            node = await snapshot_after(session, "small = 1")
            _, second_bytes = await fork(session, node, "ray", items)
            await fork(session, node, "local", len(NODES))
            runs = {"local": [], "ray": []}
            for _ in range(rounds):
                for place, results in runs.items():
                    results.append(await fork(session, node, place, items))
        finally:
            await session.shutdown()
        platform = node.manifest.platform
        local, ray = ([seconds / items for seconds, _ in runs[place]] for place in runs)
        return {
            "vmm": choice.describe(platform.vmm),
            "emulated": drivers.is_emulated(platform.vmm.name),
            "host_cpus": os.cpu_count(),
            "nodes": len(NODES),
            "items": items,
            "image_bytes": catalog.by_id(store.home, platform.image).root.stat().st_size,
            "snapshot_bytes": stored,
            "first_fork_seconds": first_seconds,
            "first_fork_bytes_a_node": first_bytes // len(NODES),
            "second_fork_bytes_a_node": second_bytes // len(NODES),
            "same_snapshot_bytes": sum(moved for _, moved in runs["ray"]),
            "local_seconds_an_item": local,
            "ray_seconds_an_item": ray,
            "ratio": statistics.median(ray) / statistics.median(local),
            "target": TARGET,
        }


def show(found):
    where = "under emulation" if found["emulated"] else "on KVM"
    print(
        f"{found['vmm']}, {where}. {found['nodes']} Ray nodes share this host's {found['host_cpus']} CPUs.\n"
    )
    rows = {
        "Image (once a node; not sent here)": format_size(found["image_bytes"]),
        f"Snapshot, with its template and {format_size(DATA)} of random data": format_size(
            found["snapshot_bytes"]
        ),
        "Sent to a node, first fork": format_size(found["first_fork_bytes_a_node"]),
        "Sent to a node, after `small = 1`": format_size(found["second_fork_bytes_a_node"]),
        "Sent, same snapshot again": format_size(found["same_snapshot_bytes"]),
        f"First fork of {found['items']}, with joining Ray": f"{found['first_fork_seconds']:.1f} s",
        "An item, local (median)": f"{statistics.median(found['local_seconds_an_item']):.3f} s",
        "An item, on Ray (median)": f"{statistics.median(found['ray_seconds_an_item']):.3f} s",
        f"Ray over local (target: at most {TARGET}x)": f"{found['ratio']:.2f}x",
    }
    print("| Measure | Value |\n|---|---|")
    for name, value in rows.items():
        print(f"| {name} | {value} |")
    print(f"\n{json.dumps(found)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--items", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        found = asyncio.run(measure(options.items, options.rounds))
        show(found)
        if options.json:
            options.json.write_text(json.dumps(found, indent=2) + "\n")
        return 0
    home = Home()
    with Store(
        home, lazy=True
    ) as store:  # whatever must be downloaded, before the namespace closes the way out
        chosen = settings.load(store.folder, arguments=SETTINGS)
        platform = asyncio.run(choice.platform(Runtime(store, chosen, store.folder, progress=print)))
    cluster = Cluster(home.folder("cache") / f"cluster-{os.getpid()}")
    try:
        for name in NODES:
            seed(cluster.home(name), catalog.by_id(home, platform.image))
            # Firecracker's probe boots Linux, which a node in the namespace couldn't download.
            (cluster.home(name).path / "linux").symlink_to(home.folder("linux"))
            cluster.start(name, cpus=1)
        inside = [*cluster.enter, sys.executable, __file__, *sys.argv[1:], "--inside"]
        return subprocess.run(inside, env={**os.environ, **cluster.env}).returncode
    finally:
        cluster.stop()


if __name__ == "__main__":
    sys.exit(main())
