"""The policy and the DNS format, as pure functions. Nothing here sends a packet."""

import contextlib
import ipaddress
import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from zeish_kernel.base.addresses import address, is_name, is_public
from zeish_kernel.errors import SettingsError
from zeish_kernel.network import dns
from zeish_kernel.network.policy import Policy


def admits(entries, name, ip, port=443, own=()):
    policy = Policy.parse(entries).with_indexes([("mirror.corp", 443)])
    return policy.admits(name, address(ip), port, [*map(address, own)])


@pytest.mark.parametrize(
    "entry",
    [
        *("", "*", "a*.example", "https://a.example", "a.example:0", "a.example:65536", "a.example:http"),
        *("a b", "a.example;drop", "10.0.0.0/33", "10.0.0", "0x7f.1", "bücher.example", "localhost"),
        *("127.0.0.1", "[::1]", "a..example", "a.example\n.x", "none"),
    ],
)
def test_an_entry_that_cannot_be_enforced_is_refused(entry):
    with pytest.raises(SettingsError, match="`network`"):
        Policy.parse(["internet", entry])


@pytest.mark.parametrize(
    ("entries", "name", "ip", "port", "admitted"),
    [
        (["internet"], "a.example", "192.31.196.9", 22, True),
        (["internet"], "a.example", "::ffff:127.0.0.1", 80, False),
        (["internet"], "a.example", "64:ff9b::10.0.0.1", 80, False),
        (["internet"], "a.example", "2002:a00:1::", 80, False),
        (["internet"], "a.example", "100.64.0.1", 80, False),
        (["internet"], "mirror.corp", "10.0.0.1", 443, True),
        (["internet"], "mirror.corp", "10.0.0.1", 22, False),
        (["internet"], "other.corp", "10.0.0.1", 443, False),
        (["none"], "mirror.corp", "10.0.0.1", 443, False),
        ([], "a.example", "192.31.196.9", 443, False),
        (["db.corp"], "mirror.corp", "10.0.0.1", 443, False),
        ([" DB.corp.:5432"], "db.corp", "10.0.0.1", 5432, True),
        (["db.corp:5432"], "db.corp", "169.254.7.9", 5432, False),
        (["*.example"], "a.b.example", "192.31.196.9", 1, True),
        (["*.example"], "badexample", "192.31.196.9", 1, False),
        (["*.example"], "a.example", "10.0.0.1", 1, False),
        (["internet", "192.0.2.7/24"], "any.example", "192.0.2.200", 1, True),
        (["0.0.0.0/0"], "", "127.0.0.1", 1, False),
        (["0.0.0.0/0"], "", "0.0.0.0", 1, False),
        (["[fd09::9]:80"], "", "fd09::9", 80, True),
        (["[fd09::9]:80"], "", "fd09::9", 81, False),
        (["localhost:80"], "127.0.0.1", "127.0.0.1", 80, True),
    ],
)
def test_what_is_admitted(entries, name, ip, port, admitted):
    assert admits(entries, name, ip, port) is admitted


_PLACES = st.sampled_from(
    [
        *("a.example", "b.a.example", "*.example", "*.a.example", "db.corp", "localhost", "127.0.0.1"),
        *("10.0.0.0/8", "10.0.0.1", "0.0.0.0/0", "192.31.196.0/24", "192.0.0.0/8", "[fd09::/64]", "[::/0]"),
    ]
)
_ENTRIES = st.just("internet") | st.builds(
    "{}{}{}".format, st.sampled_from(["", "public:"]), _PLACES, st.sampled_from(["", ":80", ":443"])
).filter(lambda entry: not re.search(r"^public:(localhost|127)|(localhost|127.0.0.1)$", entry))


@given(st.lists(_ENTRIES, max_size=3), st.lists(_ENTRIES, max_size=3))
def test_narrowing_admits_nothing_that_either_side_refuses(servers, clients):
    wide = Policy.parse(servers)
    assert Policy.parse(wide.narrowed(servers)) == wide
    try:
        narrow = Policy.parse(wide.narrowed(clients))
    except SettingsError:
        return
    names = ["a.example", "b.a.example", "c.example", "db.corp", "localhost", "other.test"]
    addresses = [
        "10.0.0.1",
        "10.1.0.1",
        "192.31.196.9",
        "192.31.196.1",
        "192.168.0.1",
        "127.0.0.1",
        "fd09::9",
    ]
    for policy in (wide, Policy.parse(clients)):
        assert all(policy.may_look_up(name) for name in names if narrow.may_look_up(name))
        for case in itertools.product(
            names, map(address, addresses), (80, 443, 22), [[address("192.31.196.1")]]
        ):
            assert policy.admits(*case) or not narrow.admits(*case)


@pytest.mark.parametrize(
    ("servers", "entry", "becomes"),
    [
        (["internet"], "api.example:443", "public:api.example:443"),
        (["internet"], "*.example", "*.example"),
        (["internet"], "192.31.196.0/24", "public:192.31.196.0/24"),
        (["*.example:443"], "a.example:443", "public:a.example:443"),
        (["db.corp"], "db.corp:5432", "db.corp:5432"),
        (["10.0.0.0/8"], "10.1.0.0/16:22", "10.1.0.0/16:22"),
        (["internet"], "10.0.0.1", None),
        (["internet"], "localhost:80", None),
        (["*.example:443"], "a.example", None),
        (["db.corp"], "internet", None),
    ],
)
def test_a_client_may_ask_for_any_part_of_the_servers_network(servers, entry, becomes):
    with pytest.raises(SettingsError, match="doesn't admit") if not becomes else contextlib.nullcontext():
        assert Policy.parse(servers).narrowed([entry]) == (becomes,)


def test_the_hosts_own_public_address_is_not_the_internet():
    assert not admits(["internet", "*.example"], "a.example", "192.31.196.1", own=["192.31.196.1"])


@given(st.ip_addresses())
def test_nothing_is_public_here_that_python_calls_private(ip):
    assert not is_public(ip) or (ip.is_global and not ip.is_multicast)


@pytest.mark.parametrize("text", ["2130706433", "127.1", "0x7f000001", "0177.0.0.1"])
def test_a_number_is_no_name(text):
    assert not is_name(text)


@given(st.binary(max_size=400))
def test_any_query_is_ignored_or_gets_a_small_answer(tail):
    question = dns.Question.parse(b"id\1\0\0\1" + bytes(6) + tail)
    many = [ipaddress.ip_address(f"fd09::{number}") for number in range(50)]
    assert question is None or len(question.answer(dns.OK, many)) <= 512
