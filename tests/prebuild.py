"""Builds the other images in the tests' home, beside `zeish install`. A test that needs one sooner waits for it."""

import sys
import time
from pathlib import Path

from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import quiet
from zeish_kernel.images import catalog
from zeish_kernel.images.build import builder

if __name__ == "__main__":
    home = Home(Path(sys.argv[1]))
    while not catalog.exists(home, "default"):  # by then the system packages are there too
        time.sleep(1)
    for name in ("interpreter", "desktop"):
        builder.ensure(home, name, quiet)
