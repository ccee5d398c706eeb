"""Which addresses are public. These are pure functions, and no packet is sent."""

from ipaddress import ip_address

import pytest

from zeish_kernel.base.addresses import is_public


@pytest.mark.parametrize(
    "text",
    [
        "168.63.129.16",
        "192.88.99.1",
        "224.0.0.1",
        "100.64.0.1",
        "2002:c01f:c401::",
        "64:ff9b::c01f:c401",
        "ff0e::1",
    ],
)
def test_special_addresses_are_not_public_whatever_python_says(text):
    assert not is_public(ip_address(text))


@pytest.mark.parametrize("text", ["168.63.129.15", "168.63.129.17", "192.31.196.1", "2620:4f:8000::1"])
def test_ordinary_addresses_are_public(text):
    assert is_public(ip_address(text))
