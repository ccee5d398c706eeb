"""The tools. Their docstrings are what a model reads."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, ParamSpec

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult
from pydantic import Field

from zeish_kernel.api.exceptions import CommandExitException, TimeoutException
from zeish_kernel.api.records import Button, CommandResult, Direction
from zeish_kernel.errors import ZeishError
from zeish_kernel.mcp_server import content, notebook
from zeish_kernel.mcp_server.sandboxes import MAIN, Sandboxes

P = ParamSpec("P")
Which = Annotated[str, Field(description="`main`, or a name that `fork` gave")]
Seconds = Annotated[float, Field(gt=0, le=3600)]
Language = Annotated[str | None, Field(description="Another of the image's languages, such as bash")]
Label = Annotated[str, Field(min_length=1, max_length=100)]
_INSTRUCTIONS = (
    "These tools act in a Linux virtual machine with a live Python, apart from the user's computer. "
    "Variables, files and processes last between calls. `undo` takes back a step. "
    "Take a snapshot before many risky ones, and fork to try several ways at once."
)
_OF_A_NOTEBOOK = (
    " The machine is a clone of the user's notebook {name}, with its variables: begin with `read_notebook` and "
    "`list_variables`. Nothing here changes the user's own kernel or files. The user sees each step, and may adopt it."
)


def _result(items: list[content.Content], failed: bool = False) -> CallToolResult:
    return CallToolResult(content=[*items], is_error=failed)


def _tool(server: MCPServer[Any]) -> Callable[[Callable[P, Awaitable[Any]]], None]:
    def register(function: Callable[P, Awaitable[Any]]) -> None:
        @functools.wraps(function)
        async def call(*args: P.args, **options: P.kwargs) -> Any:
            try:
                return await function(*args, **options)
            except ZeishError as error:
                raise ToolError(content.cut(str(error))) from None

        server.add_tool(call, structured_output=False)

    return register


def _ended(done: CommandResult | CommandExitException) -> str:
    return (
        f"{content.sections(stdout=done.stdout, stderr=done.stderr)}\n[exit code {done.exit_code}]".lstrip()
    )


def _told(words: str, news: str) -> str:
    return f"{words}\n{content.sections(files=news)}" if news else words


def _add_work(server: MCPServer[Any], boxes: Sandboxes) -> None:
    @_tool(server)
    async def run_code(
        code: str, timeout: Seconds = 120, sandbox: Which = MAIN, language: Language = None
    ) -> CallToolResult:
        """Run Python as a Jupyter cell. Returns what it printed, its last expression, and its plots."""
        try:
            async with boxes.step(sandbox, code, cell=True) as box:
                run = await box.run_code(code, language, timeout=timeout)
        except TimeoutException as late:
            if not late.execution:
                raise
            return _result(content.of_execution(late.execution, await boxes.news(sandbox), str(late)), True)
        return _result(content.of_execution(run, await boxes.news(sandbox)), run.error is not None)

    @_tool(server)
    async def list_variables(sandbox: Which = MAIN) -> str:
        """List Python's variables, each with its type, its shape or length, and its value if that is plain."""
        found = await (await boxes.get(sandbox)).list_variables()
        lines = (
            f"{one.name}: {one.type} {one.shape}".rstrip() + f" = {one.preview}" * bool(one.preview)
            for one in found
        )
        return content.cut("\n".join(lines) or "[none]")

    @_tool(server)
    async def restart(sandbox: Which = MAIN) -> str:
        """Start a new Python, even in a stuck cell. Variables go; files and background commands stay."""
        await (await boxes.get(sandbox)).restart_code_context("default")
        return _told("Restarted.", await boxes.news(sandbox))

    @_tool(server)
    async def run_command(
        command: str, background: bool = False, timeout: Seconds = 120, sandbox: Which = MAIN
    ) -> CallToolResult:
        """Run a line of bash. A server or a window needs `background`, which has no timeout: see `read_output`."""
        try:
            async with boxes.step(sandbox, command) as box:
                if background:
                    said, failed = f"Started with pid {(await box.commands.run(command, True)).pid}.", False
                else:
                    said, failed = _ended(await box.commands.run(command, timeout=timeout)), False
        except CommandExitException as failure:
            said, failed = _ended(failure), True
        except TimeoutException as late:
            said, failed = content.sections(stdout=late.stdout, stderr=late.stderr, error=str(late)), True
        return _result([content.text(_told(said, await boxes.news(sandbox)))], failed)

    @_tool(server)
    async def read_output(
        pid: int, wait: Annotated[float, Field(ge=0, le=3600)] = 2, sandbox: Which = MAIN
    ) -> str:
        """Read what a background command has written since the last read. It waits `wait` seconds for its end."""
        return _told(await (await boxes.job(sandbox, pid)).read(wait), await boxes.news(sandbox))

    @_tool(server)
    async def read_file(
        path: str, offset: Annotated[int, Field(ge=0)] = 0, sandbox: Which = MAIN
    ) -> CallToolResult:
        """Read text from a byte offset, a page at a time, or look at a PNG or a JPEG."""
        data, skipped = b"", 0
        async with await (await boxes.get(sandbox)).files.read(path, "stream") as chunks:
            async for chunk in chunks:
                data += chunk[offset - skipped :]
                skipped = min(offset, skipped + len(chunk))
                if len(data) > (content.MAX_IMAGE_BYTES if content.media_type(data) else content.MAX_TEXT):
                    break
        if content.media_type(data):
            return _result([content.image(data)])
        end = content.MAX_TEXT
        while content.MAX_TEXT - 3 < end < len(data) and data[end] >> 6 == 0b10:  # inside a character
            end -= 1
        more = f"\n[There is more: read on with offset={offset + end}.]" if len(data) > end else ""
        return _result([content.text(data[:end].decode(errors="replace") + more or "[empty]")])

    @_tool(server)
    async def write_file(path: str, text: str, sandbox: Which = MAIN) -> str:
        """Write a text file, with any missing folders. A relative path starts where a command does."""
        async with boxes.step(sandbox, f"write_file {path}") as box:
            entry = await box.files.write(path, text)
        news = "\n".join(filter(None, [entry.note, await boxes.news(sandbox, entry.path)]))
        return _told(content.cut(f"Wrote {entry.size} bytes to {entry.path}."), news)

    @_tool(server)
    async def list_files(path: str = ".", depth: int = 1, sandbox: Which = MAIN) -> str:
        """List a folder, with each entry's type and size."""
        entries = await (await boxes.get(sandbox)).files.list(path, depth)
        return content.cut("\n".join(f"{one.type} {one.size} {one.path}" for one in entries) or "[empty]")


def _add_history(server: MCPServer[Any], boxes: Sandboxes) -> None:
    @_tool(server)
    async def undo(sandbox: Which = MAIN) -> str:
        """Take back the last cell, command or written file: variables, files and processes. Repeat it to go on back."""
        return _told(f"Undid: {content.cut(await boxes.undo(sandbox), 200)}", await boxes.news(sandbox))

    @_tool(server)
    async def snapshot(name: Label, sandbox: Which = MAIN) -> str:
        """Save the whole machine under a name: variables, files, processes and windows."""
        await boxes.snapshot(sandbox, name)
        return f"Saved {name}."

    @_tool(server)
    async def restore(name: Label, sandbox: Which = MAIN) -> str:
        """Rewind to any snapshot of this session. It works on a stuck or dead machine too."""
        await boxes.restore(sandbox, name)
        return _told(f"Restored {name}.", await boxes.news(sandbox))

    @_tool(server)
    async def fork(count: Annotated[int, Field(ge=1)] = 1, sandbox: Which = MAIN) -> str:
        """Make live, independent copies. Give their names as `sandbox` to the other tools."""
        return f"Started {', '.join(await boxes.fork(sandbox, count))}."

    @_tool(server)
    async def kill(sandbox: Which) -> str:
        """Destroy a sandbox. After `main` is killed, its next use starts a fresh one."""
        return "Killed." if await boxes.kill(sandbox) else "There is no such sandbox."

    @_tool(server)
    async def list_sandboxes() -> str:
        """Name this session's sandboxes and snapshots."""
        return content.cut(boxes.describe())


def _add_desktop(server: MCPServer[Any], boxes: Sandboxes) -> None:
    @_tool(server)
    async def screenshot(sandbox: Which = MAIN) -> CallToolResult:
        """Look at the desktop, if the server has `--image desktop`. A background `xterm` opens a window."""
        return _result([content.image(await (await boxes.get(sandbox)).desktop.screenshot())])

    @_tool(server)
    async def click(x: int, y: int, button: Button = "left", count: int = 1, sandbox: Which = MAIN) -> str:
        """Click at a pixel of the screenshot."""
        await (await boxes.get(sandbox)).desktop.click(x, y, button, count)
        return "Clicked."

    @_tool(server)
    async def move_mouse(x: int, y: int, sandbox: Which = MAIN) -> str:
        """Move the pointer."""
        await (await boxes.get(sandbox)).desktop.move(x, y)
        return "Moved."

    @_tool(server)
    async def scroll(direction: Direction = "down", amount: int = 3, sandbox: Which = MAIN) -> str:
        """Turn the wheel where the pointer is."""
        await (await boxes.get(sandbox)).desktop.scroll(direction, amount)
        return "Scrolled."

    @_tool(server)
    async def type_text(text: str, sandbox: Which = MAIN) -> str:
        """Type into the window that has the focus."""
        await (await boxes.get(sandbox)).desktop.type(text)
        return "Typed."

    @_tool(server)
    async def press_key(key: str, sandbox: Which = MAIN) -> str:
        """Press a key or a chord, such as `enter` or `ctrl+c`."""
        await (await boxes.get(sandbox)).desktop.key(key)
        return "Pressed."


def build(boxes: Sandboxes) -> MCPServer[Any]:
    path = boxes.source.notebook
    instructions = _INSTRUCTIONS + (_OF_A_NOTEBOOK.format(name=path.name) if path else "")
    server: MCPServer[Any] = MCPServer("zeish", instructions=instructions, log_level="WARNING")
    if path:

        @_tool(server)
        async def read_notebook(first: Annotated[int, Field(ge=1)] = 1) -> str:
            """Read the user's notebook as it was last saved: its cells, from the `first` on, with their outputs."""
            return await asyncio.to_thread(notebook.page, path, first)

    _add_work(server, boxes)
    _add_history(server, boxes)
    _add_desktop(server, boxes)
    return server
