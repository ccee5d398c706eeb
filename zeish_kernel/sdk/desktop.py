"""The screen, mouse and keyboard of a sandbox whose image has a desktop."""

from __future__ import annotations

from collections.abc import Sequence

from zeish_kernel.api import operations as ops
from zeish_kernel.api.records import Button, Direction, Screen
from zeish_kernel.sdk.files import whole
from zeish_kernel.sdk.handle import Handle


class AsyncDesktop:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    async def start(self, width: int | None = None, height: int | None = None) -> Screen:
        """Start the desktop unless it runs. Returns the screen's size and the pointer's place."""
        return await self._handle.call(ops.StartDesktop, width=width, height=height)

    async def screenshot(self) -> bytes:
        """The screen, as a PNG."""
        return bytes(await whole(self._handle.stream(ops.Screenshot)))

    async def move(self, x: int, y: int) -> None:
        """Move the pointer."""
        await self._handle.call(ops.UseMouse, action="move", x=x, y=y)

    async def click(
        self, x: int | None = None, y: int | None = None, button: Button = "left", count: int = 1
    ) -> None:
        """Click there, or where the pointer is."""
        await self._handle.call(ops.UseMouse, action="click", x=x, y=y, button=button, count=count)

    async def drag(self, start: tuple[int, int], end: tuple[int, int]) -> None:
        """Drag with the left button."""
        for action, (x, y) in (("press", start), ("release", end)):
            await self._handle.call(ops.UseMouse, action=action, x=x, y=y)

    async def scroll(self, direction: Direction = "down", amount: int = 1) -> None:
        """Turn the wheel."""
        await self._handle.call(ops.UseMouse, action="scroll", direction=direction, count=amount)

    async def type(self, text: str) -> None:
        """Type into the window that has the focus."""
        await self._handle.call(ops.TypeText, text=text)

    async def key(self, key: str | Sequence[str]) -> None:
        """Press a key or a chord: `"enter"`, `"ctrl+c"` or `["ctrl", "c"]`. X's key names work too."""
        await self._handle.call(ops.PressKey, key=key if isinstance(key, str) else "+".join(key))
