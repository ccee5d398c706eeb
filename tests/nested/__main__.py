"""Runs a command in the nested host: `PYTHONPATH=tests python -m nested COMMAND...`."""

import argparse
import contextlib
import signal
import sys

from nested.host import NestedHost, NestedHostError
from zeish_kernel.base.home import Home


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m nested", description=__doc__)
    parser.add_argument(
        "--up", action="store_true", help="keep a nested host up for other commands, until Ctrl-C"
    )
    parser.add_argument("--root", action="store_true", help="run as its root, not as its unprivileged user")
    parser.add_argument("--vmm", default="firecracker", help="the driver, which has a nested host to itself")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="may start with NAME=value words")
    arguments = parser.parse_args()
    if arguments.up == bool(arguments.command):
        parser.error("give either a command or --up")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    host = NestedHost(arguments.vmm)
    try:
        with contextlib.nullcontext() if host.is_up() and not arguments.up else host.running(Home()):
            if arguments.up:
                print("The nested host is up.", flush=True)
                signal.pause()
            return host.run(arguments.command, _show, root=arguments.root)
    except NestedHostError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _show(output: bytes) -> None:
    sys.stdout.buffer.write(output)
    sys.stdout.buffer.flush()


sys.exit(main())
