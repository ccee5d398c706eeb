"""A model explores a live notebook's data through MCP and proposes a fix, which the notebook's user adopts.

The model is a script here: `model` is where yours would choose its calls. Run `zeish install` first.
On a host with no KVM, add `--vmm qemu`.
"""

import asyncio
import os
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from jupyter_client.manager import start_new_async_kernel
from mcp import Client, StdioServerParameters

SALES = "city,price\nOslo,10\nLima,-999\nPune,20\nOslo,-999\nLima,30\n"
CELLS = [
    "import pandas as pd\nsales = pd.read_csv('sales.csv')",
    "print('The mean price is', sales.price.mean())",
]
ZEISH = [sys.executable, "-m", "zeish_kernel"]


async def model(client: Client) -> None:
    async def call(tool: str, **arguments: str) -> str:
        result = await client.call_tool(tool, arguments)
        text = "\n".join(part.text for part in result.content if part.type == "text")
        print(f"model> {tool} {arguments.get('code', '')}\n{text}\n")
        return text

    await call("read_notebook")
    (table,) = re.findall(r"^(\w+): DataFrame", await call("list_variables"), re.M)
    marker = (await call("run_code", code=f"print({table}.price.mode()[0])")).split()[-1]
    await call("run_code", code=f"{table} = {table}[{table}.price != {marker}]")
    await call("run_code", code=f"{table}.to_csv('clean.csv', index=False)")


async def main(folder: Path) -> None:
    notebook, session = folder / "sales.ipynb", f"fix-{os.urandom(2).hex()}"
    (folder / "sales.csv").write_text(SALES)
    nbformat.write(nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, CELLS)]), notebook)
    # JupyterLab tells a kernel its notebook in the same way.
    env = {**os.environ, "JPY_SESSION_NAME": str(notebook)}
    manager, kernel = await start_new_async_kernel(600, "zeish", cwd=folder, env=env)

    async def user(code: str) -> None:
        print(f"user> {code}")
        await kernel.execute_interactive(code)
        print()

    server = [*ZEISH[1:], "mcp", "--notebook", str(notebook), "--session", session, *sys.argv[1:]]
    try:
        for code in CELLS:
            await user(code)
        async with Client(
            StdioServerParameters(command=ZEISH[0], args=server, env=dict(os.environ))
        ) as client:
            await model(client)
        await user(CELLS[1])
        print("The project has clean.csv:", (folder / "clean.csv").exists())
        await user(f"%restore {session}")  # as "Continue as It" does in the history panel
        await user(CELLS[1])
        print("The project has clean.csv:", (folder / "clean.csv").exists())
    finally:
        await manager.shutdown_kernel()
        await (await asyncio.create_subprocess_exec(ZEISH[0], *server, "--forget")).wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(main(Path(name)))
