"""Fixtures for every suite. All tests share one home, so the image and the template are built once.

ZEISH_TEST_HOME names that home, and ZEISH_VMM the driver (QEMU unless it says otherwise).
"""

import asyncio
import os
import uuid
from pathlib import Path

import hangs
import pytest

ROOT = Path(__file__).parent.parent
TEST_HOME = Path(os.environ.get("ZEISH_TEST_HOME") or ROOT / ".cache" / "home")

os.environ["ZEISH_HOME"] = str(TEST_HOME)
os.environ["ZEISH_TEST_CHECKS"] = "1"  # the store raises if an event loop uses it directly
os.environ["JUPYTER_PLATFORM_DIRS"] = "1"
os.environ.setdefault("ZEISH_VMM", "qemu")
os.environ.setdefault("ZEISH_SPARES", "0")  # most tests count machines, or are the last of their kind
for name in ("ZEISH_API_URL", "ZEISH_API_KEY", "JPY_SESSION_NAME"):
    os.environ.pop(name, None)

SIZE = {"memory": "2G", "vcpus": 1}
"""The SDK's default size too, so that one template serves both."""


@pytest.fixture(scope="session", autouse=True)
def private_user_folders(tmp_path_factory):
    """Keep the user's own settings and kernelspecs out, and install ours for the tests."""
    from zeish_kernel import kernelspec

    folder = tmp_path_factory.mktemp("user")
    os.environ["XDG_CONFIG_HOME"] = str(folder / "config")
    os.environ["JUPYTER_DATA_DIR"] = str(folder / "jupyter")
    os.environ["JUPYTER_CONFIG_DIR"] = str(folder / "jupyter-config")
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "0"
    kernelspec.install("zeish", kernelspec.spec("zeish", SIZE))


@pytest.fixture(scope="module", autouse=True)
def no_grants_left(private_user_folders):
    """What one module has put in the user's settings must not reach the next."""
    from zeish_kernel.settings.sources import user_file

    path = user_file()
    yield
    path.unlink(missing_ok=True)


@pytest.fixture(scope="session")
def home():
    from zeish_kernel.base.home import Home

    return Home(TEST_HOME)


@pytest.fixture(scope="session")
def template(home, private_user_folders):
    """The shared template's node, built if it is missing."""
    from zeish_kernel import settings
    from zeish_kernel.kernel import templates
    from zeish_kernel.runtime import Runtime
    from zeish_kernel.store.store import Store

    with Store(home) as store:
        runtime = Runtime(store, settings.load(home.path, arguments=SIZE), home.path, progress=print)
        node = asyncio.run(templates.template(runtime))
        yield node


@pytest.fixture
def launch(template, tmp_path):
    """Starts kernels through a stock KernelManager: `launch(cwd=, notebook=, env=, **settings)`.

    Unless a test says otherwise, a kernel has an empty folder, a scope of its own, and saves nothing unasked.
    """
    from notebook_kernel import NotebookKernel

    started = []

    def start(cwd=None, notebook=None, env=None, manager=None, **settings):
        if cwd is None:
            cwd = tmp_path / "project"
            cwd.mkdir(exist_ok=True)
        if notebook is None:
            settings.setdefault("snapshot_scope", f"test-{uuid.uuid4().hex}")
        started.append(
            NotebookKernel(
                cwd,
                notebook,
                env or {},
                {"autosnapshot": "off", "resume": "never", **settings},
                manager or {},
            )
        )
        return started[-1].start()

    yield start
    for kernel in started:
        kernel.stop()
        kernel.remove_snapshots()


@pytest.fixture
def kernel(launch):
    return launch()


def require(lack):
    """A detector that wrongly says no would otherwise turn off both a defence and its tests."""
    if lack:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{lack.cause}. {lack.cure}")


@pytest.fixture
def jail():
    from zeish_kernel.vmm.jail import support

    require(support.find().no_jail)


@pytest.fixture
def tap():
    from zeish_kernel.network import checks
    from zeish_kernel.vmm.jail import support

    require(checks.lack(support.find()))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def is_for_this_driver(item):
        return all(os.environ["ZEISH_VMM"] in only.args for only in item.iter_markers("only_on"))

    config.hook.pytest_deselected(items=[item for item in items if not is_for_this_driver(item)])
    items[:] = filter(is_for_this_driver, items)
    for item in items:
        if "template" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.vm)
    # The nested hosts take longest, so the workers start on them at once.
    items.sort(key=lambda item: not item.get_closest_marker("nested"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    report = yield
    if call.excinfo and "from pytest-timeout" in str(call.excinfo.value):
        report.sections += [*hangs.evidence(), *hangs.evidence_of_relays()]
    return report
