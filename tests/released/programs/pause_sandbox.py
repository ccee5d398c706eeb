"""Fills a sandbox, takes a snapshot and pauses it, here or on a server. Prints the ids as JSON."""

import json

from zeish_kernel import Sandbox

box = Sandbox.create(timeout=0, metadata={"owner": "ada"}, envs={"GREETING": "hello"})
assert box.run_code("x = 41").error is None
box.files.write("notes/kept.bin", bytes(range(256)) * 1024)
command = box.commands.run("echo before; read word; echo after $word", background=True, stdin=True)
snapshot = box.create_snapshot("base")
assert box.run_code("x += 1").error is None
assert box.pause()
print(json.dumps({"sandbox": box.sandbox_id, "snapshot": snapshot.snapshot_id, "pid": command.pid}))
