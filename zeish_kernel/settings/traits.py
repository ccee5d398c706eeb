"""The settings, each a traitlet that accepts what people type."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Container, Iterable
from typing import Any, TypeVar

from traitlets import HasTraits, TraitType

from zeish_kernel.base import drivers
from zeish_kernel.base.sizes import format_size, parse_size
from zeish_kernel.errors import SettingsError
from zeish_kernel.settings import secrets
from zeish_kernel.settings.secrets import Secret

T = TypeVar("T")
MIB = 1 << 20
VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*(=[^\0]*)?")
MAX_PRELOADED = 64
AUTOSNAPSHOT_MODES = "auto", "idle", "every", "off"
_MODULE = re.compile(r"(?!.{201})[A-Za-z_]\w*(\.[A-Za-z_]\w*)*", re.ASCII)
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_TRUTH = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}


class Setting(TraitType[T, Any]):
    """`read` turns a typed value into the stored one, or raises ValueError with the cure."""

    def __init__(self, default: Any, read: Callable[[Any], T], help: str) -> None:
        super().__init__(default_value=read(default), help=help, config=True)
        self.read = read

    def validate(self, owner: object, value: Any) -> T:
        try:
            return self.read(value)
        except ValueError as error:
            shown = "used" if self.name in ("secrets", "envs") else f"{value!r:.200}"
            raise SettingsError(f"`{self.name}` can't be {shown}", str(error)) from None


def _one_of(*choices: str) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        word = "off" if value is False and "off" in choices else str(value).strip().lower()
        if word not in choices:
            raise ValueError(f"use {', '.join(choices[:-1])} or {choices[-1]}")
        return word

    return read


def _text(value: Any) -> str:
    if not isinstance(value, str) and not hasattr(value, "__fspath__"):
        raise ValueError("give text, in quotes")
    if "\0" in str(value):
        raise ValueError("leave out the NUL character")
    return str(value).strip()


def language_name(text: str) -> str:
    """As kernelspecs spell it, in lower case."""
    word = text.strip().lower()
    return {"js": "javascript", "ts": "typescript"}.get(word, word)


def _language(value: Any) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9+#._ -]{0,63}", word := language_name(_text(value))):
        raise ValueError("give a kernelspec's language, such as python, r, javascript, typescript or bash")
    return word


def _flag(value: Any) -> bool:
    if (word := str(value).strip().lower()) not in _TRUTH:
        raise ValueError("use true or false")
    return _TRUTH[word]


def _count(most: int, least: int = 1) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        if not re.fullmatch(r"\d{1,20}", str(value).strip()) or not least <= int(value) <= most:
            raise ValueError(f"give a whole number from {least} to {most}")
        return int(value)

    return read


def _size(least: int, most: int = 1 << 42) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        # A number of bytes is taken only when it is too large to have been meant as MiB or GiB.
        size = value if isinstance(value, int) and value >= MIB else parse_size(str(value))
        if not least <= size <= most:
            raise ValueError(f"give a size from {format_size(least)} to {format_size(most)}")
        return size // MIB * MIB

    return read


def duration(value: Any) -> float:
    """In seconds."""
    word = "0" if value is False else str(value).strip().lower()
    found = re.fullmatch(
        r"(\d{1,9}(?:\.\d+)?) ?(?:(s)(?:ec(?:ond)?s?)?|(m)(?:in(?:ute)?s?)?|(h)(?:ours?)?|(d)(?:ays?)?)?",
        word,
    )
    if word in ("never", "off"):
        return 0
    if not found:
        raise ValueError("give a duration such as 10s, 30m or 2h, or 0 for never")
    return float(found[1]) * _SECONDS["".join(filter(None, found.groups()[1:])) or "s"]


def _or_auto(read: Callable[[Any], int]) -> Callable[[Any], int | None]:
    return lambda value: None if value is None or str(value).strip().lower() == "auto" else read(value)


def _list(value: Any) -> tuple[str, ...]:
    """A list; or as text, a JSON list or words between commas."""
    if isinstance(value, str) and re.match(r'\s*\[\s*["\]]', value):
        import json

        with contextlib.suppress(RecursionError):
            value = json.loads(value)
    elif isinstance(value, str):
        value = [word for word in value.split(",") if word.strip()]
    if not isinstance(value, list | tuple) or not all(isinstance(word, str) for word in value):
        raise ValueError('give a list of texts, such as ["one", "two"]')
    return tuple(word.strip() for word in value)


def _envs(value: Any) -> tuple[str, ...]:
    entries = tuple(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else _list(value)
    if not all(map(VARIABLE.fullmatch, entries)):
        raise ValueError("each entry is a host variable's NAME, or NAME=value")
    return entries


def _preload(value: Any) -> bool | tuple[str, ...]:
    if (word := str(value).strip().lower()) in _TRUTH:
        return _TRUTH[word]
    modules = _list(value) if isinstance(value, str | list | tuple) else ("?",)
    if len(modules) > MAX_PRELOADED or not all(map(_MODULE.fullmatch, modules)):
        raise ValueError(
            f'use true, false, or up to {MAX_PRELOADED} modules as `import` names them, such as ["sklearn.svm"]'
        )
    return tuple(dict.fromkeys(modules)) or False


def _folders(value: Any) -> tuple[str, ...]:
    given = [value] if isinstance(value, os.PathLike) else value
    if isinstance(given, list | tuple):
        given = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in given]
    folders = tuple(os.path.normpath(os.path.expanduser(folder)) for folder in _list(given))
    if not all(map(os.path.isabs, folders)) or len(folders) > 64:
        raise ValueError('give up to 64 whole paths, such as ["/mnt/disk/data", "~/datasets"]')
    return folders


def _network(value: Any) -> tuple[str, ...]:
    entries = tuple(entry.lower() for entry in _list(value))
    if "none" in entries and len(entries) > 1:
        raise ValueError("`none` stands alone")
    return entries or ("none",)


class Settings(HasTraits):
    vmm = Setting("auto", _one_of("auto", *drivers.declared()), "The VMM. `auto` takes the first that works.")
    image = Setting("default", _text, "The name of a built image.")
    language = Setting("python", _language, "The language of the image's kernel that runs the cells.")
    memory = Setting("auto", _or_auto(_size(256 * MIB, 1 << 40)), "The guest's memory, such as 4G.")
    vcpus = Setting("auto", _or_auto(_count(32)), "The guest's CPUs.")
    disk = Setting("16G", _size(64 * MIB), "The guest's writable disk. Only what is written takes space.")
    preload = Setting(
        True, _preload, "Modules that the template imports. `true` is the usual ones, and the project's."
    )
    spares = Setting(1, _count(16, 0), "How many machines are kept ready for the next start.")
    snapshot = Setting("", _text, "The id of a snapshot to start from, in place of the template.")

    workspace = Setting(
        "add", _one_of("add", "copy", "sync", "direct", "none"), "What a cell may write in place."
    )
    workspace_admit = Setting((), _list, "Patterns of the hidden files and credentials that may enter.")
    git = Setting(False, _flag, "Whether the guest may read the project's git history.")
    workspace_root = Setting("", _text, "The folder that is copied in. By default, the project's.")
    workspace_limit = Setting("8G", _size(MIB), "The most that is copied in without %upload.")
    workspace_quota = Setting("8G", _size(MIB), "The most that the guest may write to the host.")
    data_folders = Setting((), _folders, "Host folders that the guest may read, at the same paths.")
    env_file = Setting("", _text, "A dotenv file for the guest, by its path from the workspace's root.")

    network = Setting("internet", _network, "`internet`, `none`, or a list of what the guest may reach.")
    envs = Setting((), _envs, "Host variables' names, or NAME=value, to set in the guest.")
    secrets = Setting(
        (), secrets.read, "Keys that stay on the host, as NAME=HOST. The guest gets placeholders."
    )
    outputs = Setting("contained", _one_of("contained", "trusted"), "Whether guest scripts run in the page.")
    magics = Setting(True, _flag, "Whether the host obeys the guest's magics.")
    max_clones = Setting(64, _count(4096), "The most clones that one fork runs at once on a host.")
    ray_address = Setting("", _text, "The Ray cluster for `--on ray`.")

    snapshot_scope = Setting("", _text, "Whose snapshots these are. By default, the notebook's.")
    snapshot_quota = Setting("256G", _size(MIB), "The most that one scope's snapshots may store.")
    autosnapshot = Setting("auto", _one_of(*AUTOSNAPSHOT_MODES), "When to take the snapshots for %undo.")
    autosnapshot_count = Setting(50, _count(10_000), "How many automatic snapshots a scope keeps.")
    autosnapshot_size = Setting("4G", _size(MIB), "How much a scope's automatic snapshots may store.")
    resume = Setting(
        "ask", _one_of("ask", "always", "never"), "Whether a kernel goes on where the last ended."
    )
    hibernate_after = Setting("30m", duration, "How long a kernel is idle before it sleeps. 0 is never.")
    store_limit = Setting(
        "auto", _or_auto(_size(MIB, 1 << 50)), "How much all automatic snapshots and caches may take."
    )

    @property
    def has_git(self) -> bool:
        return self.git or self.workspace == "direct"

    @property
    def masked_envs(self) -> list[str]:
        """The entries that had a secret's value in them."""
        return [entry for entry in self.envs if secrets.PLACEHOLDER in entry]

    def mask_envs(self, replaced: Iterable[Secret] = (), asked_for: Container[str] = ()) -> None:
        """Take the secrets' values out of `envs`, so that none is stored, or left there after a withdrawal.

        Those that a stronger source has `replaced` stay out too, but for the entries that are `asked_for`.
        """
        all_named = (*self.secrets, *replaced)

        def masked(entry: str) -> str:
            name, given, value = entry.partition("=")
            named, value = (
                self.secrets if entry in asked_for else all_named,
                value if given else os.environ.get(name, ""),
            )
            shown = next((one.placeholder for one in named if one.name == name), secrets.masked(value, named))
            return f"{name}={shown}" if value and shown != value else entry

        self.envs = tuple(map(masked, self.envs))

    def variables(self) -> dict[str, str]:
        """What `envs` and `secrets` give a guest. No secret's value is in them, even as a part of another."""
        entries = (entry.partition("=") for entry in self.envs)
        plain = {
            name: secrets.masked(value if given else os.environ[name], self.secrets)
            for name, given, value in entries
            if given or name in os.environ
        }
        return plain | {secret.name: secret.placeholder for secret in self.secrets if not secret.header}
