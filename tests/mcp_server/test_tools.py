"""`zeish mcp`, driven over stdio by the official client."""

import base64
import contextlib
import os

import pytest
from mcp import Client, StdioServerParameters
from server.running import ZEISH

from zeish_kernel.mcp_server.content import MAX_TEXT


@contextlib.asynccontextmanager
async def session(*flags):
    command = StdioServerParameters(command=ZEISH[0], args=[*ZEISH[1:], "mcp", *flags], env=dict(os.environ))
    async with Client(command) as client:

        async def call(tool, failing=False, **arguments):
            result = await client.call_tool(tool, arguments)
            assert bool(result.is_error) == failing, result.content
            last = result.content[-1]
            return base64.b64decode(last.data) if last.type == "image" else last.text

        yield call


async def test_a_model_can_work_rewind_and_fork(template):
    async with session("--max-sandboxes", "2") as call:
        assert await call("run_code", code="x = 1; print('hi'); x") == "[stdout]\nhi\n[result]\n1"
        flood = await call("run_code", True, code="print('a' * 10**5); 1 / 0")
        assert len(flood) < MAX_TEXT + 500 and "characters cut" in flood and "ZeroDivisionError" in flood
        assert await call("run_command", True, command="echo no; exit 2") == "[stdout]\nno\n[exit code 2]"
        late = await call("run_command", True, command="echo so far; sleep 10000", timeout=5)
        assert late.startswith("[stdout]\nso far\n[error]\n")

        await call("write_file", path="long", text="a" + "é" * MAX_TEXT)
        assert (await call("read_file", path="long")).endswith(
            f"é\n[There is more: read on with offset={MAX_TEXT - 1}.]"
        )
        assert await call("read_file", path="long", offset=2 * MAX_TEXT - 1) == "é"
        assert "/home/user/long" in await call("list_files")
        assert "No such file" in await call("read_file", True, path="absent")

        await call("snapshot", name="base")
        assert await call("fork") == "Started clone-1."
        assert "kill some" in await call("fork", True)
        await call("run_code", code="x = 2")
        assert await call("run_code", code="x", sandbox="clone-1") == "[result]\n1"
        await call("kill", sandbox="clone-1")
        await call("restore", name="base")
        assert "nothing to undo" in await call("undo", True)
        assert await call("run_code", code="x") == "[result]\n1"
        assert await call("list_sandboxes") == "Sandboxes: main\nSnapshots: base"

        await call("run_code", code="x = 3")
        await call("run_command", command="rm long")
        assert await call("undo") == "Undid: rm long" and await call("undo") == "Undid: x = 3"
        assert await call("run_code", code="x, len(open('long').read(1))") == "[result]\n(1, 1)"

        job = "echo one; until [ -e go ]; do sleep 0.2; done; echo two >&2; exit 4"
        pid = int((await call("run_command", command=job, background=True)).split()[-1].rstrip("."))
        while (said := await call("read_output", pid=pid, wait=0.5)) == "[still running]":
            pass
        assert said == "[stdout]\none\n[still running]"
        await call("write_file", path="go", text="")
        assert await call("read_output", pid=pid, wait=600) == "[stderr]\ntwo\n[exit code 4]"
        rich = "from IPython.display import *; display(Markdown('# a'), HTML('<b>b</b>'), JSON({'c': 1}))"
        assert await call("run_code", code=rich) == '[result]\n# a\n<b>b</b>\n{"c": 1}'

        assert "status 3" in await call("run_code", True, code="import os; os._exit(3)")
        deaf = "x = 1; import signal; signal.signal(2, signal.SIG_IGN); print('so far')\nwhile True: pass"
        late = await call("run_code", True, code=deaf, timeout=15)
        assert late.startswith("[stdout]\nso far\n[timeout]\n") and "restart" in late
        assert "never ran" in await call("run_code", True, code="x", timeout=0.2)
        assert await call("run_command", command="echo beside") == "[stdout]\nbeside\n[exit code 0]"
        await call("restart")
        assert await call("run_code", code="'x' in dir(), open('long').read(1)") == "[result]\n(False, 'a')"

        plot = await call("run_code", code="import matplotlib.pyplot as plt; plt.plot([1, 2]);", timeout=600)
        assert plot.startswith(b"\x89PNG")


async def test_every_tool_has_the_project_as_it_is_now(template, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").write_text("secret")
    async with session("--workspace", "add") as call:
        for content in ("one", "two"):
            (tmp_path / "a.py").write_text(content)
            assert await call("run_command", command="cat a.py") == f"[stdout]\n{content}\n[exit code 0]"
        assert "Held in zeish-out/" in await call("write_file", path="a.py", text="three")
        again = await call("write_file", path="a.py", text="three")
        assert "not in the project (it changes a file of yours): a.py" in again and again.endswith(
            "change a.py"
        )
        assert "Only in this machine" in await call("write_file", path="/tmp/c.csv", text="c")
        assert "In the user's project: b.csv" in await call("write_file", path="b.csv", text="b")
        assert [(tmp_path / name).read_text() for name in ("a.py", "b.csv")] == ["two", "b"]
        await call("undo")
        assert not (tmp_path / "b.csv").exists() and await call("read_file", path="a.py") == "three"
        assert "workspace_admit" in await call("read_file", True, path=".env")
        assert "workspace_admit" in await call("run_code", True, code="open('.env')")


@pytest.mark.full
@pytest.mark.timeout(1800)  # it may have to build the image
async def test_a_model_can_use_the_desktop(template):
    async with session("--image", "desktop", "--preload", "false") as call:
        empty = await call("screenshot")
        await call("run_command", command="xterm -geometry +0+0 -e sh", background=True)
        await call("run_command", command="xdotool search --sync --onlyvisible --class xterm")
        await call("click", x=100, y=100)
        await call("scroll")
        await call("type_text", text="touch typed")
        await call("press_key", key="enter")
        await call("move_mouse", x=7, y=9)
        said = await call(
            "run_command", command="until [ -e typed ]; do sleep 0.2; done; xdotool getmouselocation"
        )
        assert "x:7 y:9" in said and empty.startswith(b"\x89PNG") and await call("screenshot") != empty
