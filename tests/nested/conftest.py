import os

import pytest

from zeish_kernel.home import Home

# These need a working Firecracker, so they run only as part of the inner run.
collect_ignore = [] if os.environ.get("ZEISH_VMM") == "firecracker" else ["inside"]


@pytest.fixture(scope="session")
def home():
    return Home(os.environ["ZEISH_TEST_HOME"])
