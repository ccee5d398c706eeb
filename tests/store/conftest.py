import pytest
from store_model import PLATFORM

from zeish_kernel.base.home import Home
from zeish_kernel.store import gc
from zeish_kernel.store.store import Store


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(gc, "RESERVE", 4096)
    with Store(Home(tmp_path / "home")) as store:
        (store.home.folder("images", "files") / f"{PLATFORM.image}.squashfs").touch()
        yield store
