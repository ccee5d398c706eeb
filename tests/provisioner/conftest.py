import uuid

import pytest
from notebook_kernel import NotebookKernel


@pytest.fixture(scope="module")
def shared(template, tmp_path_factory):
    """One kernel for the tests of a module that leave it as usable as they found it."""
    settings = {"autosnapshot": "off", "snapshot_scope": f"test-{uuid.uuid4().hex}"}
    kernel = NotebookKernel(tmp_path_factory.mktemp("project"), None, {}, settings, {})
    try:
        yield kernel.start()
    finally:
        kernel.stop()
        kernel.remove_snapshots()
