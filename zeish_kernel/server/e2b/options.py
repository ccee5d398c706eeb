"""E2B's options for a sandbox, as ours. One that has no counterpart is refused by its name."""

from __future__ import annotations

from typing import Any

from zeish_kernel.api import operations as ops
from zeish_kernel.base.fields import field_of
from zeish_kernel.kernel.message import Json
from zeish_kernel.sdk import network as sdk_network
from zeish_kernel.server.e2b.base import unsupported

TEMPLATES = dict.fromkeys(("base", "code-interpreter-v1"), "interpreter")
"""The default templates of E2B's clients, and our image for each."""
_SETTINGS = {"envVars": "envs", "cpuCount": "vcpus"}
_AT_ONCE = 0.001


def refuse_others(given: Json, *known: str) -> None:
    for name, value in given.items():
        if value and name not in known:
            raise unsupported(name)


def seconds(given: Json) -> Any:
    """For E2B a `timeout` of 0 has run out, where ours never does."""
    timeout = given.get("timeout")
    return 300 if timeout is None else timeout or _AT_ONCE


def network(given: Json, allow_internet_access: object) -> list[str] | None:
    if given.get("exposeLocalhostPorts") is False:
        raise unsupported("exposeLocalhostPorts=False")
    refuse_others(given, "allowOut", "denyOut", "rules", "exposeLocalhostPorts", "allowPublicTraffic")
    lists = {"allow_out": given.get("allowOut"), "deny_out": given.get("denyOut")}
    return sdk_network.entries(lists, None if allow_internet_access is None else bool(allow_internet_access))


def _mounts(given: Any) -> Any:
    """What isn't a name for each of several paths is left for the operation to refuse."""
    try:
        mounts = {one["path"]: one["name"] for one in given}
    except (TypeError, KeyError):
        return [given]
    return mounts if len(mounts) == len(given) else given


def creation(given: Json, template: Any) -> ops.CreateSandbox:
    """`secure` changes nothing, as every sandbox has its tokens. For `mcp`, the client itself runs a command."""
    refuse_others(
        given,
        *("templateID", "timeout", "metadata", "secure", "mcp", "memoryMB", "volumeMounts", *_SETTINGS),
        *("autoPause", "autoPauseMemory", "autoResume", "network", "allow_internet_access"),
    )
    settings = {ours: given[theirs] for theirs, ours in _SETTINGS.items() if given.get(theirs)}
    if given.get("memoryMB"):
        settings["memory"] = f"{given['memoryMB']}M"
    if entries := network(field_of(given, "network"), given.get("allow_internet_access")):
        settings["network"] = entries
    if rules := sdk_network.rules(field_of(given, "network")):
        settings["secrets"] = rules
    lifecycle: Any = {
        "on_timeout": "pause" if given.get("autoPause") else "kill",
        "auto_resume": bool(field_of(given, "autoResume").get("enabled")),
        "keep_memory": given.get("autoPauseMemory") is not False,
    }
    metadata = given.get("metadata") or {}
    return ops.CreateSandbox(
        template=template,
        timeout=seconds(given),
        metadata=metadata,
        settings=settings,
        lifecycle=lifecycle,
        public_ports=field_of(given, "network").get("allowPublicTraffic"),
        volume_mounts=_mounts(given.get("volumeMounts") or []),
    )
