"""QEMU on KVM. It shares all but its CPU with emulation, so a nested host runs only a part unless asked."""

import os

from nested import outer
from zeish_kernel.base import kvm

pytestmark = outer.MARKS


def pytest_generate_tests(metafunc):
    whole = os.environ.get("ZEISH_TEST_WHOLE_SUITE") or not kvm.obstacle()
    outer.parametrize(metafunc, "qemu-kvm", "" if whole else "every_driver")


def test_on_qemu_kvm(request, inner):
    outer.report(request, "qemu-kvm", inner)
