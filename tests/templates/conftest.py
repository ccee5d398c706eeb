"""A tenant with a home of its own and a quota."""

import math

import pytest
from images.conftest import slim  # noqa: F401

from zeish_kernel.base.home import Home
from zeish_kernel.errors import StoreFull
from zeish_kernel.sandboxes import Host


class Tenant(Host):
    quota = math.inf

    async def room_to_store(self):
        if (left := self.quota - self.templates.stored_bytes()) <= 0:
            raise StoreFull("The quota is used up", "delete something")
        return left


@pytest.fixture
async def tenant(tmp_path):
    yield (host := Tenant(Home(tmp_path / "home")))
    await host.close()
