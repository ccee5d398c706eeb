"""All that depends on the driver, on the Cloud Hypervisor that a variable names. No registry has one."""

import pytest

from nested import binary, outer

pytestmark = outer.MARKS

if "cloud-hypervisor" not in binary.named():
    pytest.skip(f"{binary.VARIABLES['cloud-hypervisor']} names no binary", allow_module_level=True)


def pytest_generate_tests(metafunc):
    outer.parametrize(metafunc, "cloud-hypervisor")


def test_on_cloud_hypervisor(request, inner):
    outer.report(request, "cloud-hypervisor", inner)
