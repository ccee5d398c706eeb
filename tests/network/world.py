"""A small internet with no way to the real one: `python world.py FOLDER HOST COMMAND...`.

It runs in new network and mount namespaces, and is the outside. COMMAND runs in one more network
namespace, the host, as an unprivileged user. HOST is `full`, `no-tun` or `no-namespaces`.
"""

import base64
import hashlib
import http.server
import io
import ipaddress
import os
import socket
import socketserver
import ssl
import stat
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

from zeish_kernel.network import dns

sys.path.append(str(Path(__file__).parents[1]))

USER = 54321
# The "public" ranges are those of AS112, which exists to swallow stray packets.
OUTSIDE = (
    "192.31.196.9/24",
    "2620:4f:8000::9/64",
    "10.9.0.9/24",
    "10.9.0.8/24",
    "fd09::9/64",
    "169.254.7.9/24",
)
HOST = ("192.31.196.1/24", "2620:4f:8000::1/64", "10.9.0.1/24", "fd09::1/64", "169.254.7.1/24")
NAMES = {
    "www.example": ["192.31.196.9", "2620:4f:8000::9"],
    "a.cdn.example": ["192.31.196.9"],
    "inner.cdn.example": ["10.9.0.8"],
    "rebound.example": ["127.0.0.1"],
    "api.example": ["192.31.196.9", "2620:4f:8000::9"],
    "db.corp": ["10.9.0.9"],
    "mirror.corp": ["10.9.0.8"],
}
LOGIN = "builder:s3cr3t-of-the-host"
TOKEN = "t0k3n-of-the-host"
MIRROR = "https://mirror.corp:8443"


def wheel():
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("tiny.py", "WORD = 'tiny'")
        archive.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        archive.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("tiny-1.0.dist-info/RECORD", "")
    return packed.getvalue()


DEB = bytes(range(256)) * 4096
PAGES = {
    f"/{TOKEN}/files/tiny-1.0-py3-none-any.whl": wheel(),
    f"/{TOKEN}/simple/tiny/": f'<a href="{MIRROR}/{TOKEN}/files/tiny-1.0-py3-none-any.whl">tiny</a>'.encode(),
    "/files/tiny-1.0-py3-none-any.whl": wheel(),
    "/debian/Packages": (
        f"Package: tiny\nVersion: 1\nArchitecture: all\nFilename: tiny.deb\nSize: {len(DEB)}\n"
        f"SHA256: {hashlib.sha256(DEB).hexdigest()}\n"
    ).encode(),
    "/debian/tiny.deb": DEB,
    "/admin": b"not a package",
}


class Site(http.server.BaseHTTPRequestHandler):
    """The mirror on 8443 wants the login, and the site on 80 wants none."""

    def do_GET(self):
        path = self.path.replace("/./", "/")
        known = self.headers["Authorization"] == f"Basic {base64.b64encode(LOGIN.encode()).decode()}"
        status = 404 if path not in PAGES else 200 if known or self.server.server_address[1] == 80 else 401
        body = PAGES[path] if status == 200 else b""
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if path.endswith("/") else "application/octet-stream")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        while piece := self.request.recv(1 << 16):
            self.request.sendall(piece)


class Names(socketserver.BaseRequestHandler):
    def handle(self):
        question = dns.Question.parse(self.request[0])
        with open(Path(sys.argv[1], f"asked-{sys.argv[2]}"), "a") as log:
            print(question.name, file=log)
        found = [*map(ipaddress.ip_address, NAMES.get(question.name, ()))]
        self.request[1].sendto(
            question.answer(dns.OK if found else dns.NO_SUCH_NAME, found), self.client_address
        )


class Server(socketserver.ThreadingTCPServer):
    address_family, daemon_threads = socket.AF_INET6, True

    def handle_error(self, *arguments):
        pass


def serve(server):
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def run(*argv, **options):
    subprocess.run([*map(str, argv)], check=True, **options)


def wire_up(host_namespace):
    def configure(addresses):
        lines = [f"address add {each} dev wan{' nodad' * (':' in each)}" for each in addresses]
        return "\n".join(["link set lo up", "link set wan up", *lines, ""]).encode()

    host_namespace.touch()
    run("unshare", f"--net={host_namespace}", "true")
    run("ip", "link", "add", "wan", "type", "veth", "peer", "name", "wan", "netns", host_namespace)
    run("ip", "-batch", "-", input=configure(OUTSIDE))
    run("nsenter", f"--net={host_namespace}", "ip", "-batch", "-", input=configure(HOST))


def start_servers(folder):
    if not (folder / "ca.pem").exists():
        subject = ["-subj", "/CN=mirror.corp", "-addext", "subjectAltName=DNS:mirror.corp"]
        key = [
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
            "-nodes",
            "-keyout",
            folder / "key.pem",
        ]
        run("openssl", "req", "-x509", *key, *subject, "-out", folder / "ca.pem", capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "ca.pem", folder / "key.pem")
    mirror = Server(("::", 8443), Site)
    mirror.socket = tls.wrap_socket(mirror.socket, server_side=True)
    names = socketserver.UDPServer(("10.9.0.9", 53), Names)
    for server in (mirror, names, Server(("::", 80), Site), *(Server(("::", p), Echo) for p in (5432, 5433))):
        serve(server)
    from keys.mock_api import MockApi

    MockApi(folder, "api.example", addresses=["0.0.0.0", "::"], port=443)
    (folder / f"asked-{sys.argv[2]}").write_text("")
    (folder / "resolv.conf").write_text("nameserver 10.9.0.9\n")
    run("mount", "--bind", folder / "resolv.conf", "/etc/resolv.conf")


def uncover(paths):
    """Let any user reach these folders, and nothing beside them, in this mount namespace alone."""
    # A folder that is itself private, as a clone in a temporary one is, is reached through its entries.
    private = {path for path in paths if not path.stat().st_mode & stat.S_IXOTH}
    paths = (paths - private) | {entry for path in private for entry in path.iterdir() if entry.exists()}
    here = os.getcwd()
    held = {path: os.open(path, os.O_PATH) for path in sorted(paths)}
    for path, fd in held.items():
        for above in reversed(path.parents):
            if above.exists() and not above.stat().st_mode & stat.S_IXOTH:
                run("mount", "-t", "tmpfs", "-o", "mode=755", "cover", above)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.mkdir() if stat.S_ISDIR(os.fstat(fd).st_mode) else path.touch()
            run("mount", "--no-canonicalize", "--bind", f"/proc/{os.getpid()}/fd/{fd}", path)
    os.chdir(here)


def main():
    folder, host, *command = Path(sys.argv[1]), *sys.argv[2:]
    assert not Path("/proc/net/route").read_text().splitlines()[1:], "this needs a namespace of its own"
    os.umask(0o022)
    # An ordinary user who runs the tests is root only in a user namespace, and unprivileged already.
    root = Path("/proc/self/uid_map").read_text().split()[2] != "1"
    if root:
        uncover({Path(path).resolve() for path in (sys.base_prefix, sys.prefix, os.getcwd(), folder)})
    if root or host == "no-tun":
        run("mount", "-t", "tmpfs", "-o", "mode=755", "devices", "/dev/net")
    if root:
        os.mknod("/dev/net/tun", stat.S_IFCHR, os.makedev(10, 200))
        os.chmod("/dev/net/tun", 0o600 if host == "no-tun" else 0o666)
    wire_up(folder / "host.net")
    start_servers(folder)
    prefix = ["nsenter", f"--net={folder / 'host.net'}"]
    if root:
        run("chown", "-R", f"{USER}:{USER}", folder / "user")
        prefix += ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups"]
    else:
        prefix += ["unshare", f"--map-user={USER}", f"--map-group={USER}"]
    if host == "no-namespaces":
        prefix += ["bwrap", "--unshare-user", "--disable-userns", "--dev-bind", "/", "/"]
    sys.exit(subprocess.run([*prefix, *command]).returncode)


if __name__ == "__main__":
    main()
