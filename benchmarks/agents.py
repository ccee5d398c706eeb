"""What a clone of a notebook costs, and a request that carries a secret."""

from __future__ import annotations

import http.server
import threading
import time
import warnings

from kernels import hold, settle
from steps import Bench

from zeish_kernel import Sandbox

ASK = """
import http.client, os, time
def ask(port):
    connection, times = http.client.HTTPConnection("localhost", port), []
    for _ in range(51):
        began = time.perf_counter()
        connection.request("GET", "/", headers={"Authorization": os.environ["KEY"]})
        connection.getresponse().read()
        times.append(time.perf_counter() - began)
    return sorted(times)[25]
"""


class Empty(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        self.send_response(204)
        self.end_headers()

    def log_message(self, *arguments: object) -> None:
        pass


def measure(bench: Bench) -> None:
    with warnings.catch_warnings(action="ignore"):
        _clone(bench)
        _secret(bench)


def _clone(bench: Bench) -> None:
    with bench.kernel() as kernel:
        kernel.run(hold(512), "%snapshot held")
        for repeat in range(bench.repeats + 1):
            settle()
            forked = kernel.run("%%fork 1\n1")
            settle()
            began = time.perf_counter()
            with Sandbox.from_notebook(bench.folder, spares=0, **bench.settings) as box:
                box.list_code_contexts()
                cloned = time.perf_counter() - began
                box.run_code("1")
                answered = time.perf_counter() - began
            if repeat:  # the first loads both sides' modules
                bench.report.add("a fork of one", forked)
                bench.report.add("a notebook's clone", cloned)
                bench.report.add("a notebook's clone, to its first step's end", answered)


def _secret(bench: Bench) -> None:
    servers = [http.server.ThreadingHTTPServer(("127.0.0.1", 0), Empty) for _ in range(2)]
    for server in servers:
        threading.Thread(target=server.serve_forever, daemon=True).start()
    hosts = [f"localhost:{server.server_port}" for server in servers]
    secrets = {"KEY": {"value": "a-value-to-measure", "hosts": hosts[:1]}}
    with Sandbox.create(network=hosts, secrets=secrets, spares=0, **bench.settings) as box:
        box.run_code(ASK)
        for _ in range(bench.repeats):
            for name, server in zip(("a request with a secret", "a request with none"), servers, strict=True):
                bench.report.add(name, float(box.run_code(f"ask({server.server_port})").text or ""))
    for server in servers:
        server.shutdown()
