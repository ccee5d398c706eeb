"""Changing the network policy of a sandbox that runs."""

from __future__ import annotations

from dataclasses import replace

from zeish_kernel.api import operations as ops
from zeish_kernel.api import records as r
from zeish_kernel.base.tasks import to_the_end
from zeish_kernel.network.policy import Policy
from zeish_kernel.sandboxes.host import Host, handles
from zeish_kernel.settings import Settings


@handles(ops.UpdateNetwork)
async def update(host: Host, operation: ops.UpdateNetwork) -> r.Done:
    box = host.box(operation.sandbox_id)
    async with box.changing:
        given = {name: value for name, value in box.origin.settings.items() if name != "network"}
        if operation.network is not None:
            given["network"] = operation.network
        origin, runtime = replace(box.origin, settings=given), box.live.runtime
        network = host.settings(origin).network
        policy = Policy.parse(network)
        if box.last_pause:  # first, so that going back to it never opens what has been closed
            async with box.recording:
                host.box(operation.sandbox_id)  # it may have been killed meanwhile
                box.last_pause = replace(box.last_pause, origin=origin)
                await to_the_end(host.store.call(host.paused.put, box.last_pause))
        # Its clones share the old settings, and keep them.
        box.origin, runtime.settings = (
            origin,
            Settings(**{**runtime.settings.trait_values(), "network": network}),
        )
        await to_the_end(box.machine.network.change(policy))
        box.log.add("state", f"Its network is now: {', '.join(network)}.")
    return r.Done()
