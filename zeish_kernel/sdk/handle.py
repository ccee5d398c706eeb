"""What the parts of one sandbox share: its id, and the way to its backend."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from zeish_kernel.api.exceptions import SandboxException, translated
from zeish_kernel.api.operations import Backend, Listing, OnSandbox
from zeish_kernel.api.shared_settings import server_address
from zeish_kernel.base.tasks import log
from zeish_kernel.errors import ZeishError
from zeish_kernel.sdk import engine
from zeish_kernel.settings import known_keys

T = TypeVar("T")
Callback = Callable[[T], object] | None


def backend_for(api_url: str | None = None, api_key: str | None = None) -> Backend:
    try:
        address = server_address(api_url, api_key)
        if address:
            from zeish_kernel.sdk.remote import Remote

            return engine.engine.backend(address, lambda: Remote(*address))
    except ZeishError as error:
        raise translated(error) from None
    return local_backend()


def local_backend() -> Backend:
    from zeish_kernel.base.home import Home
    from zeish_kernel.sandboxes import Host

    try:
        home = Home()
        return engine.engine.backend(home.path, lambda: Host(home))
    except ZeishError as error:
        raise translated(error) from None


async def notify(callback: Callback[T], value: T) -> None:
    if callback and inspect.isawaitable(result := callback(value)):
        await result


@dataclass(frozen=True)
class Handle:
    backend: Backend
    sandbox_id: str

    def make(self, kind: type[OnSandbox[T]], **arguments: Any) -> OnSandbox[T]:
        """An argument of None takes the operation's default."""
        if isinstance(envs := arguments.get("envs"), dict):
            known_keys.hint(envs, Path.cwd(), log.warning)
        return kind(sandbox_id=self.sandbox_id, **{k: v for k, v in arguments.items() if v is not None})

    async def call(self, kind: type[OnSandbox[T]], **arguments: Any) -> T:
        return await engine.run(self.backend.call(self.make(kind, **arguments)))

    def stream(self, kind: type[OnSandbox[T]], **arguments: Any) -> engine.Stream[T]:
        return engine.Stream(self.backend.stream(self.make(kind, **arguments)))


class AsyncPaginator(Generic[T]):
    def __init__(self, backend: Backend, listing: Listing[T]) -> None:
        self._backend = backend
        self._listing = listing
        self.has_next = True
        self.next_token = listing.next_token

    async def next_items(self) -> list[T]:
        """The next page, while `has_next`. `Sandbox`'s pages are iterable too."""
        if not self.has_next:
            raise SandboxException("There are no more pages", "check `has_next` first")
        listing = self._listing.model_copy(update={"next_token": self.next_token})
        page = await engine.run(self._backend.call(listing))
        self.next_token, self.has_next = page.next_token, page.next_token is not None
        return page.items
