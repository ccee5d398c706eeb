import asyncio
import base64
from concurrent.futures import ThreadPoolExecutor

import pytest
from sdk.cells import UNTIL_GO, begin

from zeish_guest.shell import values
from zeish_kernel import AsyncSandbox, Execution, InvalidArgumentException, TimeoutException
from zeish_kernel.base.deadlines import patience


def test_results_errors_and_callbacks(box):
    out, err, results, errors = [], [], [], []
    hear = {"on_stdout": out.append, "on_stderr": err.append, "on_result": results.append}
    code = """
import os, sys
from IPython.display import HTML, Image
print("a\\u2028b"); print("warn", file=sys.stderr)
display(HTML("<b>x</b>"), Image(b"\\x89PNG\\r\\n\\x1a\\n"))
display({"application/json": {"a": 1}, "x/y": "z"}, raw=True)
os.getcwd()
"""
    run = box.run_code(code, **hear)
    assert (run.text, run.error, run.execution_count) == ("'/home/user'", None, 1)
    assert "".join(run.logs.stdout) == "".join(map(str, out)) == "a\u2028b\n"
    assert "".join(run.logs.stderr) == "".join(message.line for message in err) == "warn\n"
    html, image, custom, value = run.results
    assert results == run.results and value.is_main_result and html.html == "<b>x</b>"
    assert base64.b64decode(image.png).startswith(b"\x89PNG") and "png" in image.formats()
    assert (custom.json, custom.extra) == ({"a": 1}, {"x/y": "z"})

    failed = box.run_code("1 / 0", on_error=errors.append)
    assert errors == [failed.error] and failed.error.name == "ZeroDivisionError"
    assert "1 / 0" in failed.error.traceback

    assert box.run_code("os.environ['ONCE']", envs={"ONCE": "it's"}).text == '"it\'s"'
    assert box.run_code("'ONCE' in os.environ").text == "False"
    assert "Magics are off" in str(box.run_code("%snapshot mine"))
    with pytest.raises(InvalidArgumentException, match="`timeout`"):
        box.run_code("1", timeout=-1)


def test_case_14_the_cell_after_a_timed_out_one_runs(box):
    box.run_code("import sys, time; kept = 7")
    code = "print('so far'); print('careful', file=sys.stderr); display(5); time.sleep(10_000)"
    for hear in ({}, {"on_stdout": str}):  # a server answers with a status, or in a stream's last line
        with pytest.raises(TimeoutException, match="interrupted") as late:
            box.run_code(code, timeout=patience(1), **hear)
        assert (late.value.started, late.value.stdout, late.value.stderr) == (True, "so far\n", "careful\n")
        assert [result.text for result in late.value.execution.results] == ["5"]
    assert box.run_code("kept", timeout=patience(20)).text == "7"

    with ThreadPoolExecutor() as pool:
        first = begin(pool, box, f"{UNTIL_GO}; 'undisturbed'")
        try:
            with pytest.raises(TimeoutException, match="never ran") as late:
                box.run_code("kept = 8", timeout=0.2)
        finally:
            box.files.write("go", "")
    assert (late.value.started, late.value.execution) == (False, Execution())
    assert (first.result().text, box.run_code("kept").text) == ("'undisturbed'", "7")


def test_map_takes_plain_data_from_any_python_and_code_only_from_its_own(box, monkeypatch):
    theirs = box.run_code("import sys; print(*sys.version_info[:2], sep='.', end='')").logs.stdout
    if "".join(theirs) == values.PYTHON:
        assert box.map("item(3)", [lambda n: n + 1])[0].text == "4"
        monkeypatch.setattr(values, "PYTHON", "3.0")
    refusal = f"Item 1 holds a function .* Python {values.PYTHON}, .* Python {''.join(theirs)}: "
    with pytest.raises(InvalidArgumentException, match=refusal):
        box.map("item", [1, {"deep": [lambda n: n + 1]}])
    plain = {"a": [1, 2.5, None, True, "é"], "b": {}}
    whole, foreign = box.map("item", [plain, Execution])
    assert whole.text == repr(plain)
    assert foreign.error.name == "ModuleNotFoundError" and "pass plain data" in foreign.error.value


async def test_commands_and_files_work_while_a_cell_runs(where):
    async with await AsyncSandbox.create(envs={"GREETING": "hi"}) as box:
        began = asyncio.Event()

        async def heard(message):
            began.set()

        code = (
            "import os, time\nprint('go', flush=True)\nwhile not os.path.exists('stop'): time.sleep(0.1)\n5"
        )
        cell = asyncio.create_task(box.run_code(code, on_stdout=heard))
        await began.wait()
        lines = []
        handle = await box.commands.run("echo $GREETING", background=True, on_stdout=lines.append)
        assert (await handle.wait()).stdout == "".join(lines) == "hi\n" and not cell.done()

        async def chunks():
            yield b"a"
            yield b"b"

        await box.files.write("stop", chunks())
        assert (await cell).text == "5"
        assert [chunk async for chunk in await box.files.read("stop", format="stream")] == [b"ab"]
    assert not await box.is_running()
