"""All that depends on the driver, on the real Firecracker."""

from nested import binary, outer

pytestmark = outer.MARKS


def pytest_generate_tests(metafunc):
    whole = outer.wants_whole_suite() or "firecracker" in binary.named()
    outer.parametrize(metafunc, "firecracker", "" if whole else "not whole_suite")


def test_on_firecracker(request, inner):
    outer.report(request, "firecracker", inner)
