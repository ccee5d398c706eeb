"""Who is at the other end of a connection on the loopback."""

import os
import socket
import sys

import pytest

from zeish_kernel.base import peers


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_an_open_socket_is_ours_and_a_closed_one_nobodys(listener, monkeypatch, platform):
    import psutil  # noqa: F401 (before the platform is changed)

    monkeypatch.setattr(sys, "platform", platform)
    with socket.create_connection(ours := listener.getsockname()) as client:
        assert peers.is_this_user(theirs := client.getsockname(), ours)
    assert not peers.is_this_user(theirs, ours)
    assert not peers.is_this_user(ours, ("127.0.0.1", 1))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_users_is_not(listener):
    with socket.socket() as client:
        os.fchown(client.fileno(), 54321, 54321)
        os.seteuid(54321)
        try:
            client.connect(listener.getsockname())
        finally:
            os.seteuid(0)
        assert not peers.is_this_user(client.getsockname(), listener.getsockname())
