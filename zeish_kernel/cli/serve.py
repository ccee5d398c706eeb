"""`zeish serve`."""

import argparse
import asyncio
import logging
import math
import os
import re
import ssl

from zeish_kernel.api.shared_settings import DEFAULT_SERVER
from zeish_kernel.base.sizes import parse_size
from zeish_kernel.cli import terminal
from zeish_kernel.cli.output import say, tell
from zeish_kernel.errors import HostError, SettingsError
from zeish_kernel.settings.traits import duration

_SHORTEST_KEY = 16


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("give a whole number above 0")
    return int(text)


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _duration(text: str) -> float:
    try:
        return duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", text):
        raise argparse.ArgumentTypeError(
            "use up to 64 letters, digits, `_`, `.` and `-`, with a letter or digit first"
        )
    return text


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: loopback)")
    add("--port", type=int, default=8750, help="0 takes a free one (default: 8750)")
    add(
        "--name",
        type=_name,
        default=DEFAULT_SERVER,
        help=f"whose paused sandboxes and snapshots it serves (default: {DEFAULT_SERVER})",
    )
    add(
        "--pause-on-stop",
        action="store_true",
        help="pause running sandboxes when it stops, for its next start",
    )
    add("--tls-cert", metavar="FILE", help="serve HTTPS with this PEM certificate chain")
    add("--tls-key", metavar="FILE", help="its private key, unless that is in the same file")
    add("--max-machines", type=_positive, metavar="N", help="at once (default: by this host's memory)")
    add(
        "--max-memory",
        type=_size,
        metavar="SIZE",
        help="that a client may ask for (default: half the host's)",
    )
    add("--rate-limit", type=_positive, default=200, metavar="N", help="requests a second (default: 200)")
    add("--token-seconds", type=_positive, default=300, metavar="N", help="a token's life (default: 300)")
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


async def _serve(args: argparse.Namespace, key: str) -> None:
    from tornado.netutil import bind_sockets

    from zeish_kernel.base.home import Home
    from zeish_kernel.base.sizes import host_memory
    from zeish_kernel.fork.pool import clone_share
    from zeish_kernel.sandboxes.isolation import settings_for
    from zeish_kernel.server import app
    from zeish_kernel.server.base import Service
    from zeish_kernel.server.policy import Limits, ServerHost

    tls, base = _tls(args), await settings_for("serve", terminal.given_settings(args))
    half = host_memory() // 2
    limits = Limits(
        machines=args.max_machines or max(1, half // clone_share(base.memory or half)),
        memory=args.max_memory or max(half, base.memory or 0),
        vcpus=max(os.cpu_count() or 1, base.vcpus or 1),
        requests_per_second=args.rate_limit,
        token_seconds=args.token_seconds,
        kernel_seconds=args.kernel_timeout or math.inf,
    )
    try:
        if not 0 <= args.port < 1 << 16:
            raise OSError("there is no such port")
        listeners = bind_sockets(args.port, args.host)
    except OSError as error:
        raise HostError(
            f"Can't listen on {args.host}:{args.port} ({error})", "change --host or --port"
        ) from None
    address, port = listeners[0].getsockname()[:2]
    if not tls and not address.startswith(("127.", "::1")):
        tell("zeish: The key will cross the network in clear: give --tls-cert.")
    service = Service(ServerHost(Home(), base, limits, key, args.name), limits, key)
    shown = f"[{address}]" if ":" in address else address
    url = f"{'https' if tls else 'http'}://{shown}:{port}"
    service.host.pauses_on_stop = args.pause_on_stop
    say(f"Serving on {url}")
    # The key itself stays out of whatever keeps this output.
    tell(f'For E2B\'s clients: export E2B_API_URL={url} E2B_SANDBOX_URL={url} E2B_API_KEY="$ZEISH_API_KEY"')
    await app.serve(service, listeners, tls)


def run(args: argparse.Namespace) -> int:
    key = os.environ.pop("ZEISH_API_KEY", "").strip()  # so that no child process has it
    if len(key) < _SHORTEST_KEY or not key.isascii() or not key.isprintable():
        raise SettingsError(
            f"The server needs a key of {_SHORTEST_KEY} or more ASCII characters",
            "run `export ZEISH_API_KEY=$(openssl rand -hex 24)` first",
        )
    logging.basicConfig(format="zeish: %(message)s")
    logging.getLogger("zeish").setLevel(logging.INFO)
    asyncio.run(_serve(args, key))
    return 0
