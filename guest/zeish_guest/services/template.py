"""What a template's build has set: its variables, its user, its working folder and its start command.

They are kept on the machine's disk, so every copy has them, and so has a boot.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from dataclasses import asdict, dataclass, field
from typing import Any

from zeish_guest import local, paths
from zeish_guest.sandboxd import fork_server, kernelspecs, processes
from zeish_guest.sandboxd.calls import Call, Refused, on_wake, service
from zeish_guest.sandboxd.processes import defaults

_RECORD = f"{local.RUN}/disk/template.json"
_USER = "user"
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(?::([-+])([^}]*))?\})", re.ASCII)


@dataclass
class Template:
    env: dict[str, str] = field(default_factory=dict)
    user: str = ""
    """Without one, steps run as `user`, and a sandbox's cells as the image's."""
    workdir: str = ""
    """Without one it is the user's home."""
    start: dict[str, str] = field(default_factory=dict)
    """Its `cmd` and `ready`, with the `user` and the `cwd` that they had."""

    @property
    def acting(self) -> str:
        return self.user or _USER

    def folder(self, user: str = "") -> str:
        home = processes.identify(user or self.acting)[2]
        return self.workdir or (home if os.path.isdir(home) else "/")


_template = Template()


def _apply() -> None:
    defaults.image_env = {**defaults.image_env, **_template.env}
    defaults.user, defaults.cwd = _template.user or defaults.user, _template.folder()


def _keep() -> dict[str, Any]:
    _apply()
    with open(_RECORD, "w") as file:
        json.dump(asdict(_template), file)
    return {}


@on_wake
def recall(args: dict[str, Any]) -> None:
    global _template
    if args["reason"] == "new":
        cwd = defaults.cwd
        # What the user has done to the disk must not stop a boot.
        with contextlib.suppress(OSError, ValueError, TypeError, LookupError), open(_RECORD) as file:
            _template = Template(**json.load(file))
            _apply()
        if args.get("workspace"):
            defaults.cwd = cwd
    zone = defaults.host_env.get("TZ", "")
    if "TZ" in _template.env and (zone in args.get("zone_files", ()) or zone.startswith(f":{local.RUN}")):
        defaults.host_env["TZ"] = _template.env["TZ"]  # the host's own zone is only a default


def _expanded(text: str) -> str:
    env = processes.environment(_template.acting, from_host=False)

    def value(found: re.Match[str]) -> str:
        own = env.get(found[1] or found[2], "")
        return {"-": own or found[4], "+": own and found[4]}.get(found[3], own)

    return _VARIABLE.sub(value, text)


def _path(text: str, start: str) -> str:
    home = processes.identify(_template.acting)[2]
    return os.path.join(start, re.sub(r"^~(?=/|$)", lambda _: home, _expanded(text)))


@service("template.get")
def get(call: Call) -> dict[str, Any]:
    return {"user": _template.user, "workdir": _template.workdir}


@service("template.begin")
def begin(call: Call) -> dict[str, Any]:
    """Once the account `user` exists. An image's own user, unless that is root, couldn't write in its home."""
    if not _template.user and processes.identify(defaults.user)[0]:
        _template.user = _USER
    return _keep()


@service("template.env")
def set_env(call: Call) -> dict[str, Any]:
    _template.env |= {name: _expanded(text) for name, text in call.args["env"].items()}
    if "TZ" in _template.env:
        defaults.host_env["TZ"] = _template.env["TZ"]
    return _keep()


@service("template.user")
def set_user(call: Call) -> dict[str, Any]:
    processes.identify(call.args["user"])
    _template.user = call.args["user"]
    return _keep()


@service("template.workdir")
def set_workdir(call: Call) -> dict[str, Any]:
    path = os.path.normpath(_path(call.args["path"], _template.workdir or "/"))
    paths.make_folders(path, processes.identify(_template.acting)[:2])
    _template.workdir = path
    return _keep()


@service("template.context")
def context(call: Call) -> dict[str, Any]:
    """The `user` and the `cwd` of a step's command."""
    user = call.args["user"] or _template.acting
    os.makedirs(cwd := _template.folder(user), exist_ok=True)  # a step may have removed it
    return {"user": user, "cwd": cwd}


@service("template.copy")
def copy(call: Call) -> dict[str, Any]:
    """Takes a tar, in chunks until a message with none."""
    import tarfile
    import zlib

    from zeish_guest.copying import Copy, Pieces

    args, pieces = call.args, call.pieces()
    owner = processes.identify(_expanded(args["owner"]) or _template.acting)[:2]
    try:
        Copy(args["source"], _path(args["target"], _template.folder()), owner, args["mode"]).unpack(
            Pieces(pieces)
        )
    except (tarfile.TarError, zlib.error, EOFError) as error:
        raise Refused(f"The upload is no tar ({error}): build with `force_upload`.", "ValueError") from None
    for _ in pieces:
        pass
    return {}


@service("template.start")
def set_start(call: Call) -> dict[str, Any]:
    """With neither command, those of the template that it was built from stay."""
    if call.args["cmd"] or call.args["ready"]:
        _template.start = {**call.args, "user": _template.acting, "cwd": _template.folder()}
        _keep()
    return _template.start


@service("template.warm")
def warm(call: Call) -> dict[str, Any]:
    """Wait until a sandbox's first kernel can be forked."""
    spec = kernelspecs.find("python")
    if spec.python:
        env = {**processes.environment(), **spec.env}
        fork_server.prepare(fork_server.Recipe.of(spec.python, call.args["preload"], env), wait=True)
    return {}
