import asyncio

import pytest

from zeish_kernel import AsyncSandbox, InvalidArgumentException, NotFoundException, PtySize


def test_a_terminal_takes_keys_and_a_handle_iterates(box):
    terminal, shown = box.pty.create(PtySize(rows=24, cols=80)), b""
    box.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    box.pty.send_stdin(terminal.pid, "stty size; sh -c 'echo sleep$((1 + 1)); exec sleep 7777'\n")
    for _, _, piece in terminal:
        if b"sleep2" in (shown := shown + piece):
            break
    assert b"30 100" in shown
    box.pty.send_stdin(terminal.pid, b"\x03")
    for _, _, piece in terminal:
        if (shown := shown + piece).endswith(b"# "):
            break
    box.pty.send_stdin(terminal.pid, "head -c 50000 /dev/zero; exit 0\n")
    pieces = []
    assert box.pty.connect(terminal.pid).wait(on_pty=pieces.append).exit_code == 0
    assert b"".join(pieces).count(0) == 50_000

    job = box.commands.run("echo out; read; echo err >&2", background=True, stdin=True)
    assert next(iter(job)) == ("out\n", None, None)
    with pytest.raises(InvalidArgumentException, match="no terminal"):
        box.pty.resize(job.pid, PtySize(1, 1))
    job.send_stdin("\n")
    assert list(job) == [(None, "err\n", None)]


async def test_a_watcher_outlives_a_pause_and_shows_no_drafts(box):
    box.files.make_dir("w")
    watcher = box.files.watch_dir("w", recursive=True, include_entry=True)
    box.files.write("w/a", "x" * 10**6, gzip=True, metadata={"by": "me=you"})
    assert [(one.name, one.type) for one in watcher.get_new_events()] == [
        ("a", "create"),
        ("a", "chmod"),
        ("a", "write"),
    ]
    assert (entry := box.files.get_info("w/a")).metadata == {"by": "me=you"} and entry.size == 10**6
    box.pause()
    box.resume()
    box.files.write("w/a", "y")
    assert [(one.type, one.entry.size) for one in watcher.get_new_events()] == [("write", 1)]
    box.commands.run("mv w/a w/b; rm w/b")
    assert [(one.name, one.type) for one in watcher.get_new_events()] == [
        ("a", "rename"),
        ("b", "create"),
        ("b", "remove"),
    ]
    watcher.stop()
    with pytest.raises(NotFoundException, match="stopped"):
        watcher.get_new_events()

    same, events = await AsyncSandbox.connect(box.sandbox_id), asyncio.Queue()
    following = await same.files.watch_dir("w", events.put_nowait)
    await same.files.make_dir("w/new")
    assert (await events.get()).name == "new"
    await following.stop()
