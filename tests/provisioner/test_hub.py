"""docs/jupyterhub.md's configuration, on a real hub with its culler. All of it listens on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import httpx
import pytest
import websocket
from server.running import until

from zeish_kernel.base.deadlines import patience
from zeish_kernel.machine import folders

PAGE = (Path(__file__).parents[2] / "docs" / "jupyterhub.md").read_text()
TOKEN = uuid.uuid4().hex
TESTING = """
import os
c.JupyterHub.bind_url, c.JupyterHub.hub_bind_url, c.ConfigurableHTTPProxy.api_url = {urls!r}
c.JupyterHub.authenticator_class, c.JupyterHub.spawner_class = "null", "simple"
c.ConfigurableHTTPProxy.command = ["{folder}/node_modules/.bin/configurable-http-proxy"]
c.SimpleLocalProcessSpawner.home_dir_template = "{folder}/{{username}}"
c.Spawner.env_keep = [name for name in os.environ if name == "PATH" or name.startswith(("ZEISH", "JUPYTER_", "XDG"))]
c.Spawner.args += ["--allow-root", "--MappingKernelManager.cull_interval=1"]
c.Spawner.http_timeout = 120
c.JupyterHub.services += [dict(name="test", api_token="{token}")]
scopes = ["admin:users", "admin:servers", "access:servers"]
c.JupyterHub.load_roles += [dict(name="test", services=["test"], scopes=scopes)]
"""


def free_url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture
def hub(template, tmp_path):
    subprocess.run(
        ["npm", "install", "--ignore-scripts", "--prefix", tmp_path, "configurable-http-proxy"], check=True
    )
    config, urls = re.search(r"```python\n(.*?)```", PAGE, re.S)[1], [free_url() for _ in range(3)]
    for usual, short in (('"10m"', '"2s"'), ("=3600", "=25"), ('=7200"', '=45", "--cull-every=2"')):
        config = config.replace(usual, short)
    (tmp_path / "jupyterhub_config.py").write_text(
        config + TESTING.format(urls=urls, folder=tmp_path, token=TOKEN)
    )
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    headers = {"Authorization": f"token {TOKEN}"}
    with (
        subprocess.Popen([sys.executable, "-m", "jupyterhub"], cwd=tmp_path, env=env) as process,
        httpx.Client(base_url=urls[0], headers=headers, trust_env=False, timeout=patience(60)) as client,
    ):
        try:
            until(lambda: not socket.socket().connect_ex(("127.0.0.1", client.base_url.port)))
            until(lambda: client.post("/hub/api/users/user").status_code == 201)
            yield client
        finally:
            process.terminate()


def open_notebook(hub):
    """Returns its kernel's id."""
    hub.post("/hub/api/users/user/server")
    until(lambda: hub.get("/hub/api/users/user").json()["servers"].get("", {}).get("ready"))
    hub.put("/user/user/api/contents/study.ipynb", json={"type": "file", "format": "text", "content": "{}"})
    session = {"path": "study.ipynb", "name": "study.ipynb", "type": "notebook", "kernel": {"name": "zeish"}}
    return hub.post("/user/user/api/sessions", json=session).json()["kernel"]["id"]


def run(hub, kernel, code):
    """What it printed."""
    url = f"ws://127.0.0.1:{hub.base_url.port}/user/user/api/kernels/{kernel}/channels"
    header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "session": "test", "version": "5.3"}
    content = {"code": code, "silent": False, "allow_stdin": True}
    channel = websocket.create_connection(
        url, patience(60), header=[f"Authorization: token {TOKEN}"], http_no_proxy=["*"]
    )
    channel.send(
        json.dumps(
            {"channel": "shell", "header": header, "parent_header": {}, "metadata": {}, "content": content}
        )
    )
    heard = []
    while not heard or heard[-1].get("execution_state") != "idle":
        if (message := json.loads(channel.recv()))["parent_header"].get("msg_id") == header["msg_id"]:
            heard.append(message["content"])
    channel.close()
    return "".join(content.get("text", "") + content.get("evalue", "") for content in heard)


@pytest.mark.full
@pytest.mark.timeout(patience(400))
def test_a_kernel_sleeps_and_continues_after_each_culler_and_a_stop(hub, home, tmp_path):
    kernel = open_notebook(hub)
    run(hub, kernel, "x = 1")
    until(lambda: not [record for _, record in folders.running(home) if str(tmp_path) in record.label])
    assert run(hub, kernel, "x += 1; print(x)") == "2\n"

    until(lambda: hub.get("/user/user/api/kernels").json() == [])
    until(lambda: not hub.get("/hub/api/users/user").json()["servers"], 120)
    for value in (3, 4):
        kernel = open_notebook(hub)
        run(hub, kernel, "%resume")
        assert run(hub, kernel, "x += 1; print(x)") == f"{value}\n"
        hub.delete("/hub/api/users/user/server")
        until(lambda: not hub.get("/hub/api/users/user").json()["servers"])
