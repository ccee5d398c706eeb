"""Evidence for a test that has run out of time. Its traceback shows only an event loop that waits."""

import asyncio
import gc
import sys


def evidence():
    """A report's sections: what each task waits for, and each running machine's console."""
    everything = gc.get_objects()

    def instances(kind):
        # `isinstance` would ask each lazy proxy for its class, and so wake it.
        return [found for found in everything if issubclass(type(found), kind)]

    waits = ["\n".join(_awaits(task.get_coro())) for task in instances(asyncio.Task) if not task.done()]
    yield "Waiting tasks", "\n\n".join(waits)
    if module := sys.modules.get("zeish_kernel.machine.machine"):
        for machine in instances(module.Machine):
            if not machine.died.done() and hasattr(getattr(machine, "driver", None), "process"):
                yield f"Console of {machine.role} {machine.id}", machine.driver.process.output


def _awaits(coroutine):
    while frame := getattr(coroutine, "cr_frame", None):
        yield f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_qualname}"
        coroutine = coroutine.cr_await
