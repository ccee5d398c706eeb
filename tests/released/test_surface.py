"""Nothing that a release offered its users is gone."""

import json

from released.history import unpack


def surface(code, folder, *paths):
    env = {"ZEISH_HOME": str(folder / "home"), "IPYTHONDIR": str(folder / "ipython")}
    return json.loads(code.program("describe_surface", *paths, cwd=folder, env=env))


def breaks(old, new, where=()):
    """Each way in which a user of the surface `old` could fail on `new`."""
    for key, value in old.items():
        place = " > ".join((*where, key))
        if key == "=required":
            continue
        if key not in new:
            yield f"{place} is gone"
        elif not key.startswith("="):
            yield from breaks(value, new[key], (*where, key))
        elif value != new[key]:
            yield f"{place} was {value}, and is {new[key]}"
    for key, value in new.items():
        if not key.startswith("=") and value.get("=required") and not old.get(key, {}).get("=required"):
            yield f"{' > '.join((*where, key))} is now required"


def test_nothing_is_gone(release, today, tmp_path):
    old = surface(release, tmp_path)
    assert list(breaks(old, surface(today, tmp_path, *old["paths"]))) == []


DAMAGE = [
    ("zeish_kernel/sdk/public.py", '    "Logs",\n', "", "names > Logs is gone"),
    ("zeish_kernel/sdk/blocking.py", "    pause = ", "    _pause = ", "names > Sandbox > pause is gone"),
    ("zeish_kernel/sdk/blocking.py", "    rename = ", "    _rename = ", "Sandbox > files > rename is gone"),
    ("zeish_kernel/sdk/commands.py", "self.pid = pid", "pass", "AsyncCommandHandle > pid is gone"),
    ("zeish_kernel/sdk/records.py", "    permissions: str\n", "", "EntryInfo > permissions is gone"),
    ("zeish_kernel/sdk/records.py", "    latex: str | None = None\n", "", "json > =position was 8, and is 7"),
    ("zeish_kernel/sdk/records.py", '    SYMLINK = "symlink"\n', "", "FileType > SYMLINK is gone"),
    ("zeish_kernel/sdk/records.py", "    vmm: str\n", "", "200 > application/json > vmm is gone"),
    ("zeish_kernel/sdk/sandbox.py", "self, port: int, host", "self, port: int, *, host", "=position is gone"),
    ("zeish_kernel/sdk/sandbox.py", "count: int = 1", "count: int", "fork > () > count is now required"),
    (
        "zeish_kernel/sdk/exceptions.py",
        "(RateLimitException)",
        "(SandboxException)",
        "a RateLimitException is gone",
    ),
    ("zeish_kernel/sdk/operations.py", "/metrics", "/usage", "GET /sandboxes/{sandbox_id}/metrics is gone"),
    (
        "zeish_kernel/sdk/operations.py",
        "    jobs:",
        "    at_once:",
        "request > application/json > jobs is gone",
    ),
    ("zeish_kernel/server/app.py", '("/metrics", Metrics),', "", "routes > /metrics$ is gone"),
    ("zeish_kernel/settings/traits.py", "ray_address =", "ray =", "settings > ray_address is gone"),
    ("zeish_kernel/settings/traits.py", '"sync", ', "", "settings > workspace > sync is gone"),
    ("zeish_kernel/cli/__init__.py", '"ps": (', '"top": (', "commands > ps is gone"),
    ("zeish_kernel/cli/image.py", '"--python"', '"--py"', "commands > image > build > --python is gone"),
    ("zeish_kernel/mcp_server/tools.py", "def press_key(", "def press(", "tools > press_key is gone"),
    ("zeish_kernel/mcp_server/tools.py", "ge=0)] = 0", "ge=0)]", "read_file > offset is now required"),
    ("guest/zeish_guest/shell/magics.py", "def redo(", "def again(", "magics > %redo is gone"),
    ("guest/zeish_guest/shell/fork_line.py", ', "on")', ")", "magics > %%fork > --on is gone"),
    ("provisioner/zeish_provisioner/provisioner.py", "class Zeish", "class ", ":ZeishProvisioner is gone"),
    ("pyproject.toml", "cli:main", "cli:run", "was zeish_kernel.cli:main, and is zeish_kernel.cli:run"),
]
"""A file, a text in it, what replaces that, and how the complaint about it ends."""


def test_the_comparison_notices_each_kind_of_removal(tmp_path):
    # A fixed commit, since the damage is spelled out for its files.
    damaged = unpack("9272047", tmp_path)
    old = surface(damaged, tmp_path)
    for name, before, after, _ in DAMAGE:
        file = damaged.folder / name
        assert before in file.read_text()
        file.write_text(file.read_text().replace(before, after))
    sdk = damaged.folder / "zeish_kernel/sdk"
    (sdk / "network.py").rename(sdk / "access.py")
    for file in (sdk / "public.py", sdk / "sandbox.py"):
        text = file.read_text().replace("sdk.network", "sdk.access")
        file.write_text(text.replace("engine, network,", "engine, access as network,"))

    found = list(breaks(old, surface(damaged, tmp_path, *old["paths"])))
    expected = [*(complaint for *_, complaint in DAMAGE), "zeish_kernel.sdk.network:ALL_TRAFFIC is gone"]
    assert [end for end in expected if not any(line.endswith(end) for line in found)] == []


def test_the_comparison_allows_additions():
    old = {"run": {"code": {"=required": True, "=position": 0}, "timeout": {"=required": False}}}
    new = {
        "run": {
            "code": {"=required": False, "=position": 0},
            "timeout": {"=required": False, "=position": 1},
            "context": {"=required": False},
        },
        "watch": {"path": {"=required": True}},
    }
    assert list(breaks(old, new)) == []
