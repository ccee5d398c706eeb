"""E2B's `Template` against a real server."""

import contextlib
import os

import e2b
import httpx
import pytest
from e2b import Template, wait_for_file, wait_for_port
from e2b_code_interpreter import Sandbox
from server.running import KEY, Server, bearer, until

import zeish_kernel

WHO = "import os, getpass; print(getpass.getuser(), os.getuid() > 0, os.getcwd(), os.environ['GREETING'])"
IDENTITY = """
import random, numpy
print(open('/etc/machine-id').read(), open('/proc/sys/kernel/random/boot_id').read())
print(random.random(), numpy.random.rand())"""


def base(context="."):
    return Template(file_context_path=context).from_template("default")


def build(template, name, **options):
    lines = []
    Template.build(template, name, on_build_logs=lambda entry: lines.append(entry.message), **options)
    return lines


def printed(box, code, **options):
    run = box.run_code(code, **options)
    assert not run.error
    return "".join(run.logs.stdout).strip()


@pytest.fixture
def name(e2b_env):
    yield (name := f"test-{os.urandom(4).hex()}")
    Template.delete(name)


@contextlib.contextmanager
def killing(box):
    try:
        yield box
    finally:
        box.kill()


def test_a_sandbox_has_its_templates_files_settings_and_running_server(name, server, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "index.html").write_text("served")
    template = (
        base(tmp_path)
        .set_envs({"GREETING": "hello", "PATH": "/opt/own:$PATH", "TZ": "Asia/Tokyo"})
        .set_user("app")
        .set_workdir("/srv/app")
        .copy("site", "www", mode=0o750)
        .run_cmd('echo "$GREETING from $(whoami)" | tee made')
        .set_start_cmd("exec python -m http.server -d www 8123", wait_for_port(8123))
    )
    assert not Template.exists(name)
    assert "hello from app" in build(template, name) and Template.exists(name)
    assert {"template_id": name, "built": True} in server.http.get("/templates").json()["items"]
    assert not server.http.get("/snapshots").json()["items"] and not Sandbox.list().next_items()

    with Sandbox.create(name) as box, zeish_kernel.Sandbox.create(name, **server.access) as ours:
        for one in (box, ours):
            run = one.commands.run("curl -s localhost:8123; echo; whoami; pwd; echo ${PATH%%:*} $TZ")
            assert run.stdout.split() == ["served", "app", "/srv/app", "/opt/own", "Asia/Tokyo"]
            assert printed(one, WHO) == "app True /srv/app hello"
        copied = box.files.get_info("www/index.html")
        assert (copied.owner, copied.mode) == ("app", 0o750)
        box.files.write("new", "")
        assert (
            box.files.read("made") == "hello from app\n" and box.files.get_info("/srv/app/new").owner == "app"
        )
        assert box.commands.run("whoami; pwd", user="root").stdout.split() == ["root", "/srv/app"]
        assert not {*printed(box, IDENTITY).split()} & {*printed(ours, IDENTITY).split()}


@pytest.mark.full
def test_its_settings_outlast_a_fork_a_snapshot_a_pause_and_a_boot(name, server):
    build(base().set_envs({"GREETING": "kept"}).set_user("app").set_workdir("/w"), name, memory_mb=768)

    def check(box):
        assert box.commands.run("echo $(whoami) $PWD $GREETING").stdout == "app /w kept\n"
        assert printed(box, WHO) == "app True /w kept" and box.get_info().memory_mb == 768

    with zeish_kernel.Sandbox.create(name, timeout=3000, **server.access) as box:
        saved = box.create_snapshot().snapshot_id
        with killing(Sandbox.create(saved)) as copy:
            check(copy)
        assert Sandbox.delete_snapshot(saved)
        (clone,) = box.fork(count=1)
        with killing(Sandbox.connect(clone.sandbox_id)) as clone:
            check(clone)
        assert Template.delete(name) and not Template.exists(name)
        for keep_memory in (True, False):
            box.pause(keep_memory=keep_memory)
            check(Sandbox.connect(box.sandbox_id, timeout=3000, request_timeout=600))


@pytest.mark.full
def test_a_sandboxs_own_variables_win_and_its_size_is_the_builds(name, server):
    build(base().set_envs({"GREETING": "built"}).run_cmd("mkdir lib; echo 'x = 7' > lib/own.py"), name)
    with Sandbox.create(name, envs={"GREETING": "given", "PYTHONPATH": "/home/user/lib"}) as box:
        assert printed(box, WHO) == "root False /home/user given"
        assert printed(box, "import own; print(own.x)") == "7"
        assert box.commands.run("whoami").stdout == "user\n"
    with pytest.raises(zeish_kernel.InvalidArgumentException, match="fixed by its build"):
        zeish_kernel.Sandbox.create(name, memory="1G", **server.access)


@pytest.mark.full
def test_steps_are_cached_until_one_differs_or_is_forced(name, tmp_path):
    def stamps(template, **options):
        build(template.run_cmd("date +%N > last"), name, **options)
        with Sandbox.create(name) as box:
            return box.commands.run("cat first data last").stdout.split()

    def steps():
        return base(tmp_path).run_cmd(f"date +%N > first # {name}").copy("data", "./")

    (tmp_path / "data").write_text("one\n")
    first = stamps(steps())
    assert stamps(steps()) == first
    (tmp_path / "data").write_text("two\n")
    changed = stamps(steps())
    assert changed[:2] == [first[0], "two"] and changed[2] != first[2]
    forced = stamps(steps().skip_cache())
    assert forced[:2] == changed[:2] and forced[2] != changed[2]
    assert stamps(steps(), skip_cache=True)[0] != first[0]


@pytest.mark.full
def test_tags_move_and_a_failed_build_changes_nothing(name):
    def version(tag):
        with Sandbox.create(f"{name}{tag}") as box:
            return box.commands.run("echo $V").stdout.strip()

    build(base().set_envs({"V": "1"}), name, tags=["default", "v1"])
    build(base().set_envs({"V": "2"}), f"{name}:V2")
    broken = base().set_envs({"V": "3"})
    with pytest.raises(e2b.BuildException, match=r"start command ended with exit status 3 \(no good\)"):
        build(broken.set_start_cmd("echo no good >&2; exit 3", wait_for_file("/never")), name)
    with pytest.raises(e2b.BuildException, match=r"Step 1 \(RUN true\) failed.*no user 'nobody2'"):
        build(base().run_cmd("true", user="nobody2"), name)
    assert (version(""), version(":v2")) == ("1", "2")
    Template.assign_tags(f"{name}:v2", "default")
    assert (version(""), version(":v1")) == ("2", "1")
    Template.remove_tags(name, "v1")
    assert {tag.tag for tag in Template.get_tags(name)} == {"default", "v2"}
    with pytest.raises(e2b.SandboxException, match="no finished build with the tag 'v1'"):
        version(":v1")
    statuses = [one.status.value for one in Template.list_builds(name).next_items()]
    assert statuses == ["error", "error", "ready", "ready"] and Template.get_info(name).build_count == 4
    assert name in [one.template_id for one in Template.list().next_items()]


@pytest.mark.full
def test_a_template_built_on_another_has_its_settings_and_starts_its_command_once(name):
    parent = base().set_envs({"GREETING": "first"}).run_cmd("sleep 4321 > /dev/null 2>&1 &")
    build(parent.set_start_cmd("echo $GREETING >> starts; exec sleep 1234", "pgrep -x sleep"), f"{name}:a")
    build(Template().from_template(f"{name}:a").set_envs({"GREETING": "$GREETING+"}), name, memory_mb=640)
    with Sandbox.create(name) as box:
        assert box.commands.run("cat starts; ps -C sleep -o args=").stdout == "first\nfirst+\nsleep 1234\n"
        assert box.get_info().memory_mb == 640


@pytest.mark.full
def test_a_flood_is_cut_short_and_a_delete_ends_the_build(name, server):
    info = Template.build_in_background(base().run_cmd(r"printf '\033]0;title\a\n'; yes"), name)
    lines = []

    def is_full():
        lines.extend(entry.message for entry in Template.get_build_status(info, len(lines)).log_entries)
        return lines and "log is full" in lines[-1]

    until(is_full, 300)
    assert len(lines) < 12_000 and r"\x1b]0;title\x07" in lines
    assert Template.delete(name)
    assert "zeish_machines 0.0" in server.http.get(f"{server.url}/metrics").text


@pytest.mark.full
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_restart_keeps_templates_and_fails_the_build_that_it_cut(template, monkeypatch, is_killed):
    @contextlib.contextmanager
    def serving(realm):
        with Server("--name", realm) as server:
            for variable, value in server.e2b_env.items():
                monkeypatch.setenv(variable, value)
            yield server

    with serving(realm := f"cut-{os.urandom(4).hex()}") as server:
        build(base().set_envs({"V": "1"}), "kept")
        info = Template.build_in_background(
            base().set_envs({"V": "2"}).run_cmd("echo on; sleep 9999"), "kept"
        )
        until(lambda: "on" in [entry.message for entry in Template.get_build_status(info).log_entries], 300)
        if is_killed:
            server.kill()
    with serving(realm):
        status = Template.get_build_status(info)
        assert status.status.value == "error" and "server stopped" in status.reason.message
        with Sandbox.create("kept") as box:
            assert box.commands.run("echo $V").stdout == "1\n"
        assert Template.delete("kept")


@pytest.mark.full
def test_a_tenant_has_its_own_templates_cache_and_quota(name, server, tmp_path):
    def tenant(*quota):
        return {"api_key": server.keys("add", f"t{os.urandom(4).hex()}", *quota).split()[-1]}

    def usage(key):
        return server.http.get("/usage", headers=bearer(key["api_key"])).json()

    steps = base().run_cmd(f"echo {name}")
    info = Template.build(steps, name)
    other = tenant("--storage", "150M", "--memory", "2G")
    assert not Template.exists(name, **other) and not Template.list(**other).next_items()
    assert not Template.delete(name, **other)
    with pytest.raises(e2b.BuildException, match="not found"):
        Template.get_build_status(info, **other)
    with pytest.raises(e2b.SandboxException, match="No template"):
        Sandbox.create(name, **other)
    with pytest.raises(e2b.BuildException, match="of memory together"):
        build(steps, name, memory_mb=3072, **other)
    assert name in build(steps, name, **other)  # it ran, and didn't come from the cache
    with pytest.raises(e2b.BuildException, match="may store 150 MiB"):
        build(base().run_cmd("head -c 200M /dev/urandom > big"), name, **other)
    (tmp_path / "big").write_bytes(os.urandom(160 << 20))
    with pytest.raises(e2b.FileUploadException, match="507"):
        build(base(tmp_path).copy("big", "big", gzip=False), name, **other)
    (tmp_path / "big").unlink()
    assert Template.exists(name, **other) and Template.delete(name, **other) and Template.exists(name)
    assert usage(other)["storage"] < 1 << 20


def test_what_cant_be_honoured_is_refused_by_name(name, server):
    for template, options, words in [
        (base(), {"max_cpu_count": 4}, "maxCpuCount"),
        (base(), {"memory_mb": 1 << 19}, "`memory` up to"),
        (base(), {"min_free_disk_mb": 1 << 29}, "min_free_disk_mb"),
        (base(), {"tags": ["a b"]}, "can't be a tag"),
        (base().set_user("a; b"), {}, "a name or a number"),
        (base().set_envs({"A": KEY}), {}, "must not enter a guest"),
        (Template().from_image("./layout"), {}, "none of its own files"),
        (Template().from_image("oci:/layout"), {}, "none of its own files"),
        (Template().from_aws_registry("localhost:1/a", "id", "key", "region"), {}, "from_aws_registry"),
        (Template().from_template("absent"), {}, "No template, snapshot or image is called 'absent'"),
    ]:
        with pytest.raises(e2b.BuildException, match=words):
            build(template, name, **options)
    for bad in ("../up", "default", "0" * 32):
        with pytest.raises(e2b.BuildException, match=r"can't name|choose another"):
            build(base(), bad)
    assert not Template.exists(name) and Template.exists("base")


def test_an_uploads_address_opens_only_that_upload(name, server):
    with httpx.Client(base_url=server.url, trust_env=False) as http:
        key, digest = {"X-API-Key": KEY}, os.urandom(32).hex()
        assert http.post("/v3/templates", json={"name": name}, headers=key).status_code == 202
        path = f"/templates/{name}/files/{digest}"
        assert http.get(path).status_code == 401
        url = http.get(path, headers=key).json()["url"]
        for wrong in (url.replace(digest, "0" * 64), url.replace("?", "0?"), url[:-1]):
            assert http.put(wrong, content=b"tar").status_code == 401
        assert not http.get(path, headers=key).json()["present"]
        assert http.put(url, content=b"tar").is_success and http.get(path, headers=key).json()["present"]
