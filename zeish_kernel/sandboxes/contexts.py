"""A sandbox's code contexts."""

from __future__ import annotations

from zeish_kernel.api import operations as ops
from zeish_kernel.api import records as r
from zeish_kernel.base import guest_names
from zeish_kernel.base.text import encodable
from zeish_kernel.kernel.guest import ContextInfo
from zeish_kernel.sandboxes import languages
from zeish_kernel.sandboxes.box import plain
from zeish_kernel.sandboxes.host import Host, handles
from zeish_kernel.settings.traits import language_name


def _record(info: ContextInfo) -> r.Context:
    return r.Context(info.id, info.language, encodable(guest_names.from_guest(info.cwd)))


@handles(ops.CreateContext)
async def create(host: Host, operation: ops.CreateContext) -> r.Context:
    session, language = host.box(operation.sandbox_id).live, language_name(operation.language)
    await languages.require(session, language)
    return _record(await session.contexts.create(language, guest_names.to_guest(operation.cwd or "")))


@handles(ops.ListLanguages)
async def list_languages(host: Host, operation: ops.ListLanguages) -> list[str]:
    return [*map(plain, await host.box(operation.sandbox_id).live.guest.languages())]


@handles(ops.ListContexts)
async def list_contexts(host: Host, operation: ops.ListContexts) -> list[r.Context]:
    return [*map(_record, host.box(operation.sandbox_id).live.contexts.listing())]


@handles(ops.RestartContext)
async def restart(host: Host, operation: ops.RestartContext) -> r.Done:
    session = (box := host.box(operation.sandbox_id)).live
    box.greeted.pop(operation.context_id, None)
    await session.contexts.restart(await languages.known(session, operation.context_id))
    return r.Done()


@handles(ops.RemoveContext)
async def remove(host: Host, operation: ops.RemoveContext) -> r.Done:
    session = host.box(operation.sandbox_id).live
    await session.contexts.remove(await languages.known(session, operation.context_id))
    return r.Done()
