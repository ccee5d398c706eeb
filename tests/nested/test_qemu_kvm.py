"""QEMU on KVM. It shares all but its CPU with emulation, so a nested host runs only a part unless asked."""

from nested import outer

pytestmark = outer.MARKS


def pytest_generate_tests(metafunc):
    outer.parametrize(metafunc, "qemu-kvm", "" if outer.wants_whole_suite() else "every_driver")


def test_on_qemu_kvm(request, inner):
    outer.report(request, "qemu-kvm", inner)
