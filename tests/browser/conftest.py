"""JupyterLab on loopback, in Debian's chromium. Screenshots go to ZEISH_SCREENSHOTS, if it names a folder."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

from zeish_kernel import kernelspec
from zeish_kernel.base.deadlines import patience

PREFERENCES = {
    # Keeps every cell in the page, where a test can see it.
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}


class Lab:
    def __init__(self, page, root, server):
        self.page, self.root = page, root
        self.url, self.token = server["url"], server["token"]

    def open(self, name, notebook, kernel="zeish", route="lab/workspaces/{stem}/tree/{name}"):
        """`notebook` may be a list of cells' code."""
        if isinstance(notebook, list):
            notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, notebook)))
        notebook.metadata.kernelspec = {"name": kernel, "display_name": kernel, "language": "python"}
        nbformat.write(notebook, self.root / name)
        self.page.goto(f"{self.url}{route.format(stem=Path(name).stem, name=name)}?token={self.token}")
        self.until_connected()

    def reopen(self):
        """As on the next morning, with a new kernel."""
        self.command("docmanager:save")
        self.page.evaluate("async () => { await jupyterapp.serviceManager.sessions.shutdownAll() }")
        self.page.reload()
        self.until_connected()

    def edit(self, source, new):
        self.cell(source).locator(".cm-content").fill(new)

    def until_connected(self):
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        self.page.wait_for_function(f"{kernel}?.status == 'idle'", polling=200)

    def command(self, name, **arguments):
        self.page.evaluate("async ([n, a]) => { await jupyterapp.commands.execute(n, a) }", [name, arguments])

    def cell(self, source):
        return (
            self.page.locator(".jp-CodeCell")
            .filter(has=self.page.locator(".cm-content", has_text=source))
            .first
        )

    def output(self, source):
        return self.cell(source).locator(".jp-Cell-outputArea")

    def run_all(self):
        self.command("notebook:run-all-cells")
        assert self.page.locator("[data-mime-type='application/vnd.jupyter.error']").all_text_contents() == []

    def run(self, source):
        self.cell(source).locator(".cm-content").click()
        self.command("notebook:run-cell")

    def themes(self):
        """Switch to each in turn. The light one comes last, since the choice outlasts the page."""
        for theme in ("Dark", "Light"):
            self.command("apputils:change-theme", theme=f"JupyterLab {theme}")
            expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme}")
            expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)
            yield theme.lower()

    def screenshot(self, name):
        folder = Path(os.environ.get("ZEISH_SCREENSHOTS") or self.root)
        self.page.screenshot(path=folder / f"{name}.png")


@pytest.fixture(scope="module")
def server(template, tmp_path_factory):
    # The home outlasts a run, and a notebook at an earlier run's path would inherit its snapshots.
    root, private = (
        tmp_path_factory.mktemp(f"notebooks-{os.urandom(4).hex()}"),
        tmp_path_factory.mktemp("lab"),
    )
    for name, values in PREFERENCES.items():
        file = private / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    trusting = kernelspec.spec("trusting", {"memory": "2G", "vcpus": 1, "outputs": "trusted"})
    kernelspec.install("trusting", trusting)
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"),
        *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
        "--JupyterNotebookApp.expose_app_in_browser=True",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--ServerApp.jpserver_extensions=jupyter_lsp=False",
        f"--LabApp.user_settings_dir={private / 'settings'}",
        f"--LabApp.workspaces_dir={private / 'workspaces'}",
    ]
    env = {**os.environ, "JUPYTER_RUNTIME_DIR": str(private)}
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=root, env=env) as process:
        try:
            deadline, record = time.monotonic() + patience(120), private / f"jpserver-{process.pid}.json"
            while not (record.exists() and record.read_text().endswith("}")):
                assert process.poll() is None and time.monotonic() < deadline, "JupyterLab didn't start"
                time.sleep(0.1)
            yield root, json.loads(record.read_text())
        finally:
            process.terminate()


@pytest.fixture
def page():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "These tests need chromium on PATH: `apt-get install chromium`."
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE *.localhost"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program, args=[only_loopback, "--no-proxy-server"]
        )
        page = browser.new_page(color_scheme="null", viewport={"width": 1280, "height": 860})
        page.set_default_timeout(1000 * patience(60))
        expect.set_options(timeout=1000 * patience(30))
        yield page
        browser.close()


@pytest.fixture
def lab(server, page):
    errors = []
    page.on("pageerror", lambda error: errors.append(error.stack or ""))
    yield Lab(page, *server)
    page.evaluate("async () => { await window.jupyterapp?.serviceManager.sessions.shutdownAll() }")
    assert [stack for stack in errors if "/zeish-kernel/" in stack] == []
