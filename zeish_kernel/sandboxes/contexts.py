"""A sandbox's code contexts."""

from __future__ import annotations

from zeish_kernel.api import operations as ops
from zeish_kernel.api import records as r
from zeish_kernel.api.exceptions import InvalidArgumentException
from zeish_kernel.kernel.guest import ContextInfo
from zeish_kernel.sandboxes.host import Host, handles

_LANGUAGES = ("python",)


def _record(info: ContextInfo) -> r.Context:
    return r.Context(info.id, info.language, info.cwd)


@handles(ops.CreateContext)
async def create(host: Host, operation: ops.CreateContext) -> r.Context:
    session, language = host.box(operation.sandbox_id).live, operation.language.lower()
    if language not in _LANGUAGES:
        raise InvalidArgumentException(f"No context here runs {language!r}", "use python, or a command")
    return _record(await session.contexts.create(language, operation.cwd or ""))


@handles(ops.ListContexts)
async def list_contexts(host: Host, operation: ops.ListContexts) -> list[r.Context]:
    session = host.box(operation.sandbox_id).live
    session.guest.require_supervision()
    return [*map(_record, session.contexts.listing())]


@handles(ops.RestartContext)
async def restart(host: Host, operation: ops.RestartContext) -> r.Done:
    await host.box(operation.sandbox_id).live.contexts.restart(operation.context_id)
    return r.Done()


@handles(ops.RemoveContext)
async def remove(host: Host, operation: ops.RemoveContext) -> r.Done:
    await host.box(operation.sandbox_id).live.contexts.remove(operation.context_id)
    return r.Done()
