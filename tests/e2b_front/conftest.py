"""E2B's own clients, pointed at a `zeish serve` on loopback."""

import pytest
from server.running import Server


@pytest.fixture(scope="module")
def server(template):
    with Server() as server:
        yield server


@pytest.fixture
def e2b_env(server, monkeypatch):
    for name, value in server.e2b_env.items():
        monkeypatch.setenv(name, value)
