"""Two notebooks and a sandbox share one home, and take random steps with kills, a full disk and damaged files.

The home is a copy of the tests' one. Unless --disk names a filesystem to fill, it lies on one of the walk's own:
ext4 for root, and otherwise a tmpfs.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack
from pathlib import Path

import psutil
from own_home import copy_home

from walk.notebook import Notebook
from walk.sandbox import Box
from walk.steps import Walk
from zeish_kernel import kernelspec, settings
from zeish_kernel.base import incidents
from zeish_kernel.base.home import Home
from zeish_kernel.kernel import templates
from zeish_kernel.runtime import Runtime
from zeish_kernel.store.store import Store

SIZE = {"memory": "2G", "vcpus": 1}


def main():
    parser = argparse.ArgumentParser("python -m walk", description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--disk", type=Path, help="a filesystem of about 8 GiB that nothing else uses")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.disk) as folder:
        if args.disk:
            return walk(Path(folder), args.steps, args.seed)
        unshare = [
            "unshare",
            "--mount",
            *([] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]),
        ]
        size = min(8 << 30, psutil.virtual_memory().total * 6 // 10)
        disk = 'truncate -s 16G "$0/disk" && mkfs.ext4 -q -m 0 "$0/disk" && mount -o loop "$0/disk" "$0"'
        mounted = f'{{ {disk}; }} 2> /dev/null || mount -t tmpfs -o size={size} walk "$0"'
        mount = f'{mounted} && exec setpriv --ambient-caps=-all --inh-caps=-all "$@"'
        again = [sys.executable, "-m", "walk", *sys.argv[1:], "--disk", folder]
        return subprocess.run([*unshare, "sh", "-c", mount, folder, *again]).returncode


def walk(folder, steps, seed):
    source = Home(os.environ.get("ZEISH_TEST_HOME") or Path(__file__).parents[2] / ".cache" / "home")
    with ExitStack() as stack:
        user = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ.update(XDG_CONFIG_HOME=str(user / "config"), JUPYTER_DATA_DIR=str(user / "jupyter"))
        os.environ.update(ZEISH_HOME=str(folder / "home"), JUPYTER_PREFER_ENV_PATH="0")
        os.environ.pop("ZEISH_API_URL", None)
        warnings.simplefilter("ignore")
        kernelspec.install("zeish", kernelspec.spec("zeish", SIZE))
        with Store(source) as store:
            template = asyncio.run(
                templates.template(Runtime(store, settings.load(user, arguments=SIZE), user))
            )
            home = copy_home(source, template.id, folder / "home")
        notebooks = []
        for name, autosnapshot in (("first", "auto"), ("second", "off")):
            notebooks.append(Notebook(name, user, home, autosnapshot))
            stack.callback(notebooks[-1].close)
        stack.callback((box := Box(home)).close)
        began, one = time.monotonic(), Walk(stack.enter_context(Store(home)), notebooks, box, seed)
        one.run(steps)
    print(f"{steps} steps of seed {seed} matched the model, in {time.monotonic() - began:.0f} s.")
    print(f"Steps: {dict(one.taken.most_common())}\nRefused under a fault: {dict(one.refusals)}")
    print(f"Incidents: {dict(incidents.counts(home))}")
    return 0


sys.exit(main())
