"""All that depends on the driver, on the real Firecracker."""

from nested import outer

pytestmark = outer.MARKS


def pytest_generate_tests(metafunc):
    outer.parametrize(metafunc, "firecracker")


def test_on_firecracker(request, inner):
    outer.report(request, "firecracker", inner)
