"""`zeish serve`."""

import argparse
import asyncio
import logging
import math
import os
import re
import socket
import ssl

from zeish_kernel.api.shared_settings import DEFAULT_SERVER
from zeish_kernel.base.home import Home
from zeish_kernel.base.sizes import parse_size
from zeish_kernel.cli import terminal
from zeish_kernel.cli.output import say, tell
from zeish_kernel.errors import HostError, SettingsError
from zeish_kernel.settings.traits import duration

_SHORTEST_KEY = 16
_LEAST_MESSAGE = 4 << 20
_FIRST_PASSED = 3
"""The descriptor at which systemd's sockets begin."""


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("give a whole number above 0")
    return int(text)


def size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _duration(text: str) -> float:
    try:
        return duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", text):
        raise argparse.ArgumentTypeError(
            "use up to 64 letters, digits, `_`, `.` and `-`, with a letter or digit first"
        )
    return text


def add_name(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--name",
        type=name,
        default=DEFAULT_SERVER,
        help=f"the server's, to which its tenants and all that they store belong (default: {DEFAULT_SERVER})",
    )


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: loopback)")
    add("--port", type=int, default=8750, help="0 takes a free one (default: 8750)")
    add_name(parser)
    add(
        "--pause-on-stop",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="when it stops, pause running sandboxes for its next start (the default), or end them",
    )
    add(
        "--public-traffic",
        choices=["asked", "default", "never"],
        default="asked",
        help="when a sandbox's ports need no token: if its client asks (the default), unless it declines, or never",
    )
    add("--tls-cert", metavar="FILE", help="serve HTTPS with this PEM certificate chain")
    add("--tls-key", metavar="FILE", help="its private key, unless that is in the same file")
    add("--max-machines", type=positive, metavar="N", help="at once (default: by this host's memory)")
    add(
        "--max-memory",
        type=size,
        metavar="SIZE",
        help="that a client may ask for (default: half the host's)",
    )
    add("--max-message", type=size, default="32M", metavar="SIZE", help="of a guest's (default: 32M)")
    add("--rate-limit", type=positive, default=200, metavar="N", help="requests a second (default: 200)")
    add("--token-seconds", type=positive, default=300, metavar="N", help="a token's life (default: 300)")
    add(
        "--kernel-timeout",
        type=_duration,
        default="12h",
        metavar="TIME",
        help="that a kernel waits for its client (default: 12h)",
    )
    terminal.add_settings(parser)


def _tls(args: argparse.Namespace) -> ssl.SSLContext | None:
    if not args.tls_cert and not args.tls_key:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(args.tls_cert or "", args.tls_key)
    except OSError as error:
        raise SettingsError(
            f"The certificate can't be used ({error})", "give --tls-cert and --tls-key as PEM files"
        ) from None
    return context


def _listeners(args: argparse.Namespace) -> list[socket.socket]:
    """Those that systemd holds, if it does. Clients then wait there during a restart."""
    from tornado.netutil import bind_sockets

    if os.environ.pop("LISTEN_PID", "") == str(os.getpid()):
        count = int(os.environ.pop("LISTEN_FDS"))
        listeners = [socket.socket(fileno=_FIRST_PASSED + number) for number in range(count)]
        for listener in listeners:
            listener.setblocking(False)
            listener.set_inheritable(False)
        return listeners
    try:
        if not 0 <= args.port < 1 << 16:
            raise OSError("there is no such port")
        return bind_sockets(args.port, args.host, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise HostError(
            f"Can't listen on {args.host}:{args.port} ({error})", "change --host or --port"
        ) from None


async def _serve(args: argparse.Namespace, home: Home, key: str) -> None:
    from zeish_kernel.base.sizes import host_memory
    from zeish_kernel.fork.pool import clone_share
    from zeish_kernel.network.policy import Policy
    from zeish_kernel.sandboxes.isolation import settings_for
    from zeish_kernel.server import app
    from zeish_kernel.server.base import Service
    from zeish_kernel.server.limits import Descriptors, Limits, raise_open_files
    from zeish_kernel.server.tenants import Tenants

    tls, base = _tls(args), await settings_for("serve", terminal.given_settings(args))
    Policy.parse(base.network)
    half, open_files = host_memory() // 2, raise_open_files()
    machines = args.max_machines or max(1, half // clone_share(base.memory or half))
    limits = Limits(
        descriptors=Descriptors.of(open_files, machines),
        memory=args.max_memory or max(half, base.memory or 0),
        vcpus=max(os.cpu_count() or 1, base.vcpus or 1),
        message=max(args.max_message, _LEAST_MESSAGE),
        requests_per_second=args.rate_limit,
        token_seconds=args.token_seconds,
        kernel_seconds=args.kernel_timeout or math.inf,
        pauses_on_stop=args.pause_on_stop,
        public_traffic=args.public_traffic,
    )
    if limits.machines < machines:
        tell(
            f"zeish: With {open_files} open files it runs at most {limits.machines} machines: raise `ulimit -Hn`."
        )
    listeners = _listeners(args)
    address, port = listeners[0].getsockname()[:2]
    if not tls and not address.startswith(("127.", "::1")):
        tell("zeish: Keys will cross the network in clear: give --tls-cert.")
    service = Service(Tenants(home, args.name, base, limits, key), limits, key)
    shown = f"[{address}]" if ":" in address else address
    url = f"{'https' if tls else 'http'}://{shown}:{port}"

    def announce() -> None:
        say(f"Serving on {url}")
        # The key itself stays out of whatever keeps this output.
        urls = " ".join(f"E2B_{part}_URL={url}" for part in ("API", "SANDBOX", "VOLUME_API"))
        tell(f'For E2B\'s clients: export {urls} E2B_API_KEY="$ZEISH_API_KEY"')

    asyncio.get_running_loop().call_soon(announce)  # by then a SIGTERM is handled
    await app.serve(service, listeners, tls)


def run(args: argparse.Namespace) -> int:
    from zeish_kernel.base import heap
    from zeish_kernel.server.keys import KeyFile, folder_of
    from zeish_kernel.server.tenants import sole_server

    key, home = os.environ.pop("ZEISH_API_KEY", "").strip(), Home()  # so that no child process has it
    is_usable = len(key) >= _SHORTEST_KEY and key.isascii() and key.isprintable()
    if not is_usable and (key or not KeyFile(folder_of(home, args.name)).read().keys):
        raise SettingsError(
            f"The server needs a key of {_SHORTEST_KEY} or more ASCII characters",
            "run `export ZEISH_API_KEY=$(openssl rand -hex 24)` first, or `zeish keys add TENANT`",
        )
    logging.basicConfig(format="zeish: %(message)s")
    logging.getLogger("zeish").setLevel(logging.INFO)
    heap.use_one_arena()
    heap.return_large_blocks()
    with sole_server(home, args.name):
        asyncio.run(_serve(args, home, key))
    return 0
