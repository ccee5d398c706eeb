"""Snapshot and restore, on whichever driver ZEISH_VMM names."""

import time

import pytest

from zeish_kernel.base.deadlines import patience
from zeish_kernel.settings import Settings

UNCACHED = """
import os
from zeish_guest import bulk
bulk.CACHED, data = 2 << 20, os.urandom(1001) * 7000
with open('/root/large', 'xb', 0) as file:
    bulk.write(file.fileno(), (memoryview(data)[at : at + 700_001] for at in range(0, len(data), 700_001)))
"""


@pytest.mark.core
def test_undo_is_exact_by_default_after_run_all_and_work_between_cells(launch):
    kernel = launch(autosnapshot=Settings().autosnapshot)
    cells = "import os", "drawn = [os.urandom(8)]", "print(drawn)", "drawn = None", "late = 1"
    runs = [kernel.wait(request) for request in [kernel.send(cell) for cell in cells]]
    assert "again" not in kernel.run("%undo --to 4").shown
    assert f"{kernel.value('drawn')}\n" == runs[2].stdout
    kernel.run("drawn.append('by a callback')", silent=True)
    kernel.run("drawn = None")
    kernel.run("%undo")
    assert kernel.value("drawn[1:]") == ["by a callback"]


@pytest.mark.core
def test_variables_and_files_come_back_and_the_clock_does_not(kernel):
    kernel.run(f"{UNCACHED}\nx = 41\nopen('/root/kept', 'w').write('precious')")
    saving = "import time\ntime.clock_settime(time.CLOCK_REALTIME, 1e9)\n%snapshot clean"
    assert "Saved clean" in kernel.run(saving).shown
    kernel.run("del x\nos.remove('/root/kept')\ny = 1")
    time.sleep(3)
    pid = kernel.pid
    assert "Restored clean" in kernel.run("%restore clean").shown
    before = time.time()
    assert before - 1 < kernel.value("time.time()") < time.time() + 1
    assert kernel.value("x, open('/root/kept').read(), 'y' in dir()") == (41, "precious", False)
    assert kernel.value("open('/root/large', 'rb').read() == data")
    assert kernel.pid == pid and kernel.manager.is_alive()


LIVE_OBJECTS = """
import queue, sqlite3, subprocess, threading
numbers = (n * n for n in range(100)); next(numbers); next(numbers)
asked, answered = queue.Queue(), queue.Queue()
threading.Thread(target=lambda: [answered.put(n + 1) for n in iter(asked.get, None)], daemon=True).start()
db = sqlite3.connect('/root/live.db'); db.execute('create table t (n)'); db.execute('insert into t values (7)')
child = subprocess.Popen(['cat'], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
"""


def test_live_objects_work_after_a_restore(kernel):
    kernel.run(LIVE_OBJECTS)
    kernel.run("%snapshot live")
    kernel.run("list(numbers); asked.put(None); db.rollback(); db.close(); child.kill(); child.wait()")
    kernel.run("%restore live")
    kernel.run("asked.put(1); db.commit(); child.stdin.write(b'echo\\n')")
    observed = (
        "next(numbers), answered.get(), db.execute('select n from t').fetchall(), child.stdout.readline()"
    )
    assert kernel.value(observed) == (4, 2, [(7,)], b"echo\n")


@pytest.mark.full
def test_ten_generations_keep_every_file_and_page(kernel):
    kernel.run("import os\nheld = []")
    for n in range(10):
        kernel.run(
            f"held.append(bytes([{n}]) * 100_000)\nopen('/root/f{n}', 'wb').write(held[-1])\n%snapshot g{n}"
        )
        kernel.run(f"held.clear()\nos.remove('/root/f{n}')\n%restore g{n}")
    kernel.run("open('/proc/sys/vm/drop_caches', 'w').write('1')")
    intact = "[held[n] == open(f'/root/f{n}', 'rb').read() == bytes([n]) * 100_000 for n in range(len(held))]"
    assert kernel.value(intact) == [True] * 10
    kernel.run("%restore g3")
    assert kernel.value(f"{intact}, os.path.exists('/root/f4')") == ([True] * 4, False)


def test_run_all_runs_each_cell_once(kernel):
    cells = [
        "log = []",
        "log.append(1)",
        "%snapshot a",
        "log.append(2)",
        "%restore a",
        "log.append(3)",
        "log",
    ]
    requests = [kernel.send(cell) for cell in cells]
    runs = [kernel.wait(request) for request in requests]
    assert [run.status for run in runs] == ["ok"] * len(cells)
    assert runs[-1].of("execute_result")[0]["data"]["text/plain"] == "[1, 3]"
    kernel.run("pass")
    for request in requests:
        run = kernel.wait(request)
        assert [content["execution_state"] for content in run.of("status")] == ["busy", "idle"]
        assert len(run.of("execute_input")) == 1 and not run.of("error")
    assert len({message["header"]["session"] for message in kernel.heard}) == 1
    assert len({message["header"]["msg_id"] for message in kernel.heard}) == len(kernel.heard)


COUNTER = """
import threading, time
def count():
    for n in range(400):
        print(n, flush=n % 7 == 0)
        time.sleep(0.005)
thread = threading.Thread(target=count); thread.start()
for n in range(3):
    %snapshot busy
thread.join()
"""


@pytest.mark.full
def test_no_line_is_lost_or_repeated_across_a_snapshot(kernel):
    assert kernel.run(COUNTER, timeout=300).stdout.split() == [str(n) for n in range(400)]


def test_a_second_snapshot_stores_only_what_changed(kernel):
    from zeish_kernel.store import names
    from zeish_kernel.store.store import Store

    kernel.run("data = bytearray(b'z') * (64 << 20)\n%snapshot first")
    kernel.run("data[5] = 0\n%snapshot second")
    with Store(kernel.home) as store:
        first, second = names.entries(store, kernel.settings["snapshot_scope"])
    assert first.bytes > 64 << 20 and second.bytes < 32 << 20


def test_the_machine_that_a_restore_leaves_is_stopped(kernel):
    kernel.run("%snapshot a")
    before = set(kernel.machines())
    kernel.run("%restore a")
    deadline = time.monotonic() + patience(30)
    while before & set(kernel.machines()) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert len(kernel.machines()) == 1 and not before & set(kernel.machines())
