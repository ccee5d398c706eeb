"""Fills a sandbox, takes a snapshot and pauses it, here or on a server. Prints the ids as JSON."""

import json

import zeish_kernel
from zeish_kernel import Sandbox

box = Sandbox.create(timeout=0, metadata={"owner": "ada"}, envs={"GREETING": "hello"})
assert box.run_code("x = 41").error is None
box.files.write("notes/kept.bin", bytes(range(256)) * 1024)
command = box.commands.run("echo before; read word; echo after $word", background=True, stdin=True)
snapshot = box.create_snapshot("base")
ids = {"sandbox": box.sandbox_id, "snapshot": snapshot.snapshot_id, "pid": command.pid}
assert box.run_code("x += 1").error is None
if hasattr(box, "pty"):  # from 0.1.0 on
    ids["context"] = box.create_code_context().id
    assert box.run_code("y = 7", context=ids["context"]).error is None
    ids["terminal"] = box.pty.create(zeish_kernel.PtySize(24, 80)).pid
    box.pty.send_stdin(ids["terminal"], "word=typed\n")
assert box.pause()
print(json.dumps(ids))
