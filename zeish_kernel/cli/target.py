"""Finds the machine that a command's TARGET names, wherever it is held."""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from zeish_kernel.api import local
from zeish_kernel.api.operations import Backend
from zeish_kernel.api.shared_settings import server_address
from zeish_kernel.base.home import Home
from zeish_kernel.errors import RequestRefused


class NoTarget(RequestRefused):
    pass


def add(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target", metavar="TARGET", help="a notebook's path, a sandbox's id, or what `zeish ps` shows"
    )


async def _scope(home: Home, path: Path) -> str:
    if sys.platform != "linux" or not path.is_file():
        return ""
    from zeish_kernel.store import scopes
    from zeish_kernel.store.store import Store

    store = Store(home, lazy=True)
    with contextlib.closing(store):
        return await store.call(scopes.of_path, store, path)


@contextlib.asynccontextmanager
async def opened(text: str) -> AsyncIterator[tuple[Backend, str]]:
    """With the id that it has there. A paused sandbox, or a server's, is named by its whole id."""
    home, text = Home(), text.strip()
    backend: Backend
    if found := await local.find(home, text, await _scope(home, Path(text).expanduser())):
        backend, text = local.Neighbour(found), found.id
    elif not re.fullmatch(r"[0-9a-f]{20}", text):
        raise NoTarget(
            f"No kernel or sandbox runs as {text}", "give a running notebook's path, or an id from `zeish ps`"
        )
    elif address := server_address():
        from zeish_kernel.sdk.remote import Remote

        backend = Remote(*address)
    else:
        from zeish_kernel.sandboxes import Host

        backend = Host(home)
    try:
        yield backend, text
    finally:
        await backend.close()
