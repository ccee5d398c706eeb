"""Waiting for whichever comes first."""

import asyncio
from collections.abc import Awaitable
from typing import Any


async def first(*rivals: Awaitable[Any]) -> int:
    """The place of the first to end, whose error is raised. The others have been cancelled by then."""
    tasks = [asyncio.ensure_future(rival) for rival in rivals]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    place = min(map(tasks.index, done))
    tasks[place].result()
    return place
