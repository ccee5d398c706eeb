"""Templates' records, plans, logs and uploads, without a machine."""

import os
import time
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zeish_kernel.api.exceptions import NotFoundException
from zeish_kernel.errors import StoreFull
from zeish_kernel.sandboxes.templates import records, storage
from zeish_kernel.sandboxes.templates.log import Log, Output
from zeish_kernel.sandboxes.templates.plan import Plan, Step
from zeish_kernel.sandboxes.templates.records import Build, Template
from zeish_kernel.sandboxes.templates.shelf import Shelf

seeded = settings(derandomize=True, deadline=None)
steps = st.lists(st.builds(Step, st.just("RUN"), st.lists(st.sampled_from("ab"), min_size=1, max_size=2)))


def build(name="one"):
    return Build(name, ["default"], 1, 512, 1024)


async def chunks(size):
    for at in range(0, size, 1 << 16):
        yield os.urandom(min(1 << 16, size - at))


@seeded
@given(steps, steps)
def test_two_plans_share_keys_for_exactly_the_steps_that_they_begin_with(first, second):
    shared = max(
        count for count in range(min(len(first), len(second)) + 1) if first[:count] == second[:count]
    )
    keys = Plan("base", first).keys("id")
    assert {*keys} & {*Plan("base", second).keys("id")} == {*keys[: shared + 1]}
    assert not {*keys} & {*Plan("base", first).keys("another")}


@seeded
@given(st.permutations(range(30)))
def test_the_build_asked_for_last_keeps_the_tag_in_whatever_order_they_end(order):
    template, start = Template("name"), records.now()
    for number in order:
        template.add(build(str(number)))
        template.assign(str(number), ["default"], start + timedelta(seconds=number))
    assert template.tagged("").id == "29" and len(template.builds) <= 22


@seeded
@given(st.lists(st.text(st.characters(categories=["L"]), min_size=1)), st.integers(1, 20))
def test_output_is_logged_in_lines_however_it_was_cut(lines, size):
    output, whole = Output(log := Log(build())), "\r\n".join(lines).encode()
    for at in range(0, len(whole), size):
        output.add(whole[at : at + size], is_error=False)
    output.close()
    assert [line.message for line in log.lines] == lines


async def test_a_change_that_fails_leaves_the_record_and_another_realm_sees_none(tenant):
    async with tenant.templates.changing("app", create=True) as template:
        template.add(build())
    with pytest.raises(NotFoundException):
        async with tenant.templates.changing("app") as template:
            template.add(build("two"))
            template.tagged("absent")
    for shelf in (tenant.templates, Shelf(tenant.store, tenant.realm)):
        assert list((await shelf.get("app")).builds) == ["one"]
    assert not await Shelf(tenant.store, "other").all()


async def test_an_upload_past_the_quota_leaves_nothing(tenant):
    tenant.quota = 1 << 20
    with pytest.raises(StoreFull):
        await storage.store_upload(tenant, "a" * 64, chunks(2 << 20))
    assert not list(tenant.templates.folder("uploads").iterdir())


async def test_uploads_give_way_to_the_quota_unless_a_build_waits_for_them(tenant):
    for digest in "ab":
        await storage.store_upload(tenant, digest * 64, chunks(1 << 20))
        os.utime(storage.upload_file(tenant, digest * 64), (time.time() - 100,) * 2)
    async with tenant.templates.changing("app", create=True) as template:
        template.add(build())
    assert storage.claim_upload(tenant, "b" * 64)
    tenant.quota = 3 << 19
    assert await storage.give_way(tenant) and await tenant.room_to_store() > 0
    assert [storage.claim_upload(tenant, digest * 64) for digest in "ab"] == [False, True]
