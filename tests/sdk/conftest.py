"""Each test that takes `where` or `box` runs twice: embedded, and against a server, which embeds the same engine."""

import contextlib

import pytest
from server.running import Server

from zeish_kernel import Sandbox


@pytest.fixture(scope="session", params=[pytest.param("embedded", marks=pytest.mark.full), "remote"])
def place(request, template):
    with Server() if request.param == "remote" else contextlib.nullcontext() as server:
        yield server


@pytest.fixture
def where(place, monkeypatch):
    """The server, or None. The SDK hears of it as a user's would, from the environment."""
    for name, value in (place.env if place else {}).items():
        monkeypatch.setenv(name, value)
    return place


@pytest.fixture
def box(where):
    with Sandbox.create(timeout=0) as box:
        yield box
        if box.is_running():
            for snapshot in list(box.list_snapshots()):
                Sandbox.delete_snapshot(snapshot.snapshot_id)


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore::zeish_kernel.api.exceptions.EmulationWarning")
