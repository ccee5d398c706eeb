"""A build's only way out: an HTTP proxy to public addresses and the host's package mirrors."""

import base64
import contextlib
import ipaddress
import socket
import threading
import urllib.request
from collections.abc import Callable, Collection, Iterator
from urllib.parse import SplitResult, unquote, urlsplit

from zeish_kernel.base.progress import Progress

Endpoint = tuple[str, int]

_MAX_HEAD = 1 << 16
_MAX_CONNECTIONS = 128
_CONNECT_SECONDS = 20
_HOP_HEADERS = (b"connection:", b"proxy-connection:", b"proxy-authorization:", b"keep-alive:")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


def endpoint(url: str) -> Endpoint:
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


def is_public(address: str) -> bool:
    """Whether an IP address is on the internet and is not this host's."""
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        inner = ipaddress.IPv4Address(ip.packed[12:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
        ip = inner or ip
    if not ip.is_global or ip.is_multicast:
        return False
    # Only an address of this host can be bound.
    try:
        with socket.socket(
            socket.AF_INET if ip.version == 4 else socket.AF_INET6, socket.SOCK_DGRAM
        ) as trial:
            trial.bind((str(ip), 0))
    except OSError:
        return True
    return False


class Proxy:
    def __init__(self, mirrors: Collection[Endpoint], progress: Progress) -> None:
        """`mirrors` are admitted whatever their address."""
        self._mirrors = mirrors
        self._progress = progress
        self._lock = threading.Lock()
        self._sockets: set[socket.socket] = set()

    @contextlib.contextmanager
    def serve(self, listener: socket.socket) -> Iterator[None]:
        """Answer on `listener`. At the end every connection is cut."""
        workers: list[threading.Thread] = []

        def accept() -> None:
            with contextlib.suppress(OSError):  # The listener was shut down.
                while True:
                    client = listener.accept()[0]
                    workers[:] = [worker for worker in workers if worker.is_alive()]
                    if len(workers) < _MAX_CONNECTIONS:
                        workers.append(_start(self._answer, client))
                    else:
                        client.close()

        acceptor = _start(accept)
        try:
            yield
        finally:
            _shut(listener, socket.SHUT_RDWR)
            acceptor.join()
            with self._lock:
                for each in self._sockets:
                    _shut(each, socket.SHUT_RDWR)
            for worker in workers:
                worker.join(_CONNECT_SECONDS)

    def _answer(self, client: socket.socket) -> None:
        with self._tracked(client):
            try:
                server = self._open(client)
            except (OSError, ValueError) as error:
                refused = isinstance(error, PermissionError)
                if refused:
                    self._progress(str(error))
                status = "403 Forbidden" if refused else "502 Bad Gateway"
                with contextlib.suppress(OSError):
                    client.sendall(f"HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{error}\n".encode())
                return
            with self._tracked(server):
                upward = _start(_pump, client, server)
                _pump(server, client)
                _shut(client, socket.SHUT_RD)
                upward.join()

    def _open(self, client: socket.socket) -> socket.socket:
        """Read a request's head, and connect to where it leads."""
        data = b""
        while b"\r\n\r\n" not in data:
            if len(data) > _MAX_HEAD or not (more := client.recv(_MAX_HEAD)):
                raise ValueError("That is no HTTP request.")
            data += more
        head, _, body = data.partition(b"\r\n\r\n")
        request, *headers = head.split(b"\r\n")
        method, target, version = request.decode("ascii").split()
        tunnel = method == "CONNECT"
        url = urlsplit(f"https://{target}" if tunnel else target)
        host, port = endpoint(url.geturl())
        headers = [line for line in headers if not line.lower().startswith(_HOP_HEADERS)]

        if upstream := _upstream(url):
            # Behind a company's proxy, names often don't resolve here, and that proxy judges them.
            with contextlib.suppress(socket.gaierror):
                self._admit(host, port)
            server = socket.create_connection(endpoint(upstream.geturl()), _CONNECT_SECONDS)
            if upstream.username:
                login = unquote(f"{upstream.username}:{upstream.password or ''}").encode()
                headers.append(b"Proxy-Authorization: Basic " + base64.b64encode(login))
        else:
            server = _connect(self._admit(host, port), port)
            target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        try:
            server.settimeout(None)
            if tunnel and not upstream:
                client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                # One request a connection, since the next may be for another host.
                headers += [] if tunnel else [b"Connection: close"]
                body = b"\r\n".join([f"{method} {target} {version}".encode(), *headers, b"", body])
            server.sendall(body)
        except OSError:
            server.close()
            raise
        return server

    def _admit(self, host: str, port: int) -> list[str]:
        """The addresses to connect to. They are not looked up again, so the name can't move meanwhile."""
        addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
        if (host, port) not in self._mirrors and not all(map(is_public, addresses)):
            raise PermissionError(
                f"Refused {host!r}, port {port}: it is neither public nor a package mirror."
            )
        return addresses

    @contextlib.contextmanager
    def _tracked(self, connection: socket.socket) -> Iterator[None]:
        with self._lock:
            self._sockets.add(connection)
        try:
            yield
        finally:
            with self._lock:
                self._sockets.remove(connection)
            connection.close()


def _upstream(url: SplitResult) -> SplitResult | None:
    proxy = urllib.request.getproxies().get(url.scheme)
    if not proxy or urllib.request.proxy_bypass(url.netloc):
        return None
    return urlsplit(proxy if "://" in proxy else f"http://{proxy}")


def _connect(addresses: list[str], port: int) -> socket.socket:
    for address in addresses[:-1]:
        with contextlib.suppress(OSError):
            return socket.create_connection((address, port), _CONNECT_SECONDS)
    return socket.create_connection((addresses[-1], port), _CONNECT_SECONDS)


def _pump(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):  # Either side may hang up at any time.
        while data := source.recv(1 << 16):
            sink.sendall(data)
    _shut(sink, socket.SHUT_WR)


def _shut(connection: socket.socket, how: int) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(how)


def _start(job: Callable[..., None], *arguments: socket.socket) -> threading.Thread:
    thread = threading.Thread(target=job, args=arguments, name="zeish-build-proxy", daemon=True)
    thread.start()
    return thread
