"""The page that `zeish serve` gives its operator, and a sandbox's public port."""

import os

import e2b
import pytest
from playwright.sync_api import expect
from server.running import Server, until

from zeish_kernel import Sandbox

pytestmark = pytest.mark.filterwarnings("ignore::zeish_kernel.EmulationWarning")
MARKUP = "<img src=x onerror=alert(1)>"


def open_with(page, key):
    page.get_by_label("Key").fill(key)
    page.get_by_role("button", name="Open").click()


def test_a_tenant_sees_pauses_and_kills_its_own(template, page, tmp_path):
    errors = []
    page.on("pageerror", errors.append)
    with Server() as server:
        access = {**server.access, "api_key": server.keys("add", "red", "--machines", "3")}
        box = Sandbox.create(timeout=0, metadata={"note": MARKUP}, **access)
        box.run_code(f"# {MARKUP}")
        saved = box.create_snapshot("base").snapshot_id

        page.goto(server.url)
        open_with(page, "wrong")
        expect(page.get_by_role("alert")).to_contain_text("The key is missing or wrong")
        open_with(page, access["api_key"])
        row = page.get_by_role("row").filter(has_text=box.sandbox_id)
        expect(row).to_contain_text("MiB of 2 GiB")
        expect(row).to_contain_text(f"note={MARKUP}")
        expect(page.locator("#usage")).to_contain_text("1 of 3 machines, 2 GiB of memory")
        expect(page.get_by_role("row").filter(has_text=saved)).to_contain_text("base")
        row.get_by_role("button", name="Log").click()
        expect(page.locator("#entries")).to_contain_text(f"# {MARKUP}")
        page.screenshot(path=f"{os.environ.get('ZEISH_SCREENSHOTS') or tmp_path}/server.png")
        assert not page.locator("img").count() and access["api_key"] not in page.url + page.content()

        page.get_by_role("button", name="Forget the key").click()
        open_with(page, server.access["api_key"])
        expect(page.locator("#sandboxes")).to_have_text("None.")
        assert box.sandbox_id not in page.content()
        page.get_by_role("button", name="Forget the key").click()
        open_with(page, access["api_key"])
        page.reload()

        row.get_by_role("button", name="Pause").click()
        expect(row).to_contain_text("paused")
        row.get_by_role("button", name="Kill").click()  # the question is dismissed
        assert box.get_info().state == "paused"
        page.once("dialog", lambda dialog: dialog.accept())
        row.get_by_role("button", name="Kill").click()
        expect(row).to_have_count(0)
        assert not box.kill() and Sandbox.delete_snapshot(saved, **access) and not errors


@pytest.mark.full
def test_a_browser_opens_a_public_port_whose_page_cannot_read_the_key(template, page):
    with Server() as server:
        options = {**server.access, "sandbox_url": server.url}
        with e2b.Sandbox.create("default", network={"allow_public_traffic": True}, **options) as box:
            box.files.write(
                "/tmp/site/index.html", "<script>document.write('keys:', sessionStorage.length)</script>"
            )
            box.commands.run("python3 -m http.server -d /tmp/site 8000", background=True, timeout=0)
            page.goto(server.url.replace("127.0.0.1", "api.localhost"))
            open_with(page, server.access["api_key"])
            expect(page.get_by_text(box.sandbox_id)).to_be_visible()
            until(lambda: page.goto(f"http://{box.get_host(8000)}").ok)
            expect(page.locator("body")).to_have_text("keys:0")
