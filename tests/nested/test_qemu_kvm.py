"""QEMU on KVM. It shares all but its CPU with emulation."""

import pytest

from nested import outer

pytestmark = [pytest.mark.full, *outer.MARKS]


def pytest_generate_tests(metafunc):
    outer.parametrize(metafunc, "qemu-kvm")


def test_on_qemu_kvm(request, inner):
    outer.report(request, "qemu-kvm", inner)
