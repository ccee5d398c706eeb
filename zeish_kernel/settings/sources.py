"""Gathers the settings from arguments, variables, the kernelspec and the two `zeish.toml` files."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from zeish_kernel.base import drivers, toml
from zeish_kernel.base.text import printable, read_text
from zeish_kernel.errors import SettingsError
from zeish_kernel.settings import env_file, known_keys, secrets
from zeish_kernel.settings.roots import project_root
from zeish_kernel.settings.secrets import Secret
from zeish_kernel.settings.traits import Settings

FILE = "zeish.toml"
_LARGEST = 64 << 10
_SIZING = {"memory", "vcpus", "disk", "image", "language", "preload", "autosnapshot", "hibernate_after"}
_WORKSPACES = ("none", "copy", "add", "sync", "direct")
"""From the strictest."""
_NARROWING = {
    "network": ("none",),
    "outputs": "contained",
    "magics": False,
    "resume": "never",
    "vmm": drivers.strictest().name,
}


def user_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "zeish" / FILE


def project_file(folder: Path) -> Path | None:
    root = project_root(folder) or folder
    for candidate in (folder, *folder.parents):
        if not candidate.is_relative_to(root):
            break
        if "zeish-out" not in candidate.parts and os.path.isfile(candidate / FILE):
            return candidate / FILE
    return None


def load(
    folder: Path,
    *,
    arguments: Mapping[str, Any] | None = None,
    spec: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
    warn: Callable[[str], None] | None = None,
) -> Settings:
    """The settings of a kernel that starts in `folder`. `defaults` are a front's own, and the weakest."""
    settings, say, replaced = Settings(), warn or (lambda text: None), list[Secret]()
    settings.observe(lambda change: replaced.extend(change.old or ()), "secrets")
    _apply(settings, defaults or {}, "the defaults")
    if user_file().is_file():
        _apply_user(settings, folder.resolve())
    if project := project_file(folder.resolve()):
        _apply_project(settings, project, say)
    _apply(settings, spec or {}, "the kernelspec")
    for name in Settings.class_trait_names():
        if value := os.environ.get(variable := f"ZEISH_{name.upper()}"):
            _apply(settings, {name: value}, variable)
    arguments = {name: value for name, value in (arguments or {}).items() if value is not None}
    _apply(settings, arguments, "the arguments")
    settings.unobserve_all()
    asked_for = settings.envs if "envs" in arguments else ()
    if settings.env_file:
        settings.envs = (*env_file.read(folder.resolve(), settings, say), *settings.envs)
    _find_secrets(settings, asked_for, None if arguments.get("secrets") else say)
    for index, secret in enumerate(replaced):
        with contextlib.suppress(ValueError):
            replaced[index] = secrets.found(secret, settings.envs)
    settings.mask_envs(replaced, asked_for)
    if warn:
        known_keys.hint(settings.variables().keys() - {one.name for one in settings.secrets}, folder, warn)
    return settings


class ValuesMissing(SettingsError):
    names: Sequence[str] = ()


def _find_secrets(settings: Settings, asked_for: Sequence[str], warn: Callable[[str], None] | None) -> None:
    """With `warn`, one that has no value is left out: a user's file serves kernels that never need it."""
    try:
        found = [secrets.found(secret, settings.envs, asked_for) for secret in settings.secrets]
    except ValueError as error:
        raise SettingsError("`secrets` can't be used", str(error)) from None
    if lacking := [secret.name for secret in found if not secret.value]:
        missing = ValuesMissing(
            f"`secrets` has no value for {', '.join(lacking)}", "set that variable here, or in `env_file`"
        )
        missing.names = lacking
        if not warn:
            raise missing
        warn(str(missing))
    settings.secrets = tuple(secret for secret in found if secret.value)


def set_for_project(root: Path, name: str, value: str) -> None:
    """Write a setting into the project's table of the user's file, which keeps its comments."""
    import tomlkit

    path = user_file().resolve()
    if path.exists():
        _read(path)  # which says what is wrong with it
    document = tomlkit.parse(read_text(path).removesuffix("\n") + "\n" if path.exists() else "")
    top = (
        document["zeish"]
        if "projects" in document.get("zeish", ()) and "projects" not in document
        else document
    )
    projects = top.setdefault("projects", tomlkit.table(is_super_table=True))
    key = next((key for key in projects if Path(os.path.expanduser(key)).resolve() == root), str(root))
    projects.setdefault(key, {})[name] = value
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(tomlkit.dumps(document), encoding="utf-8")


def _read(path: Path) -> dict[str, Any]:
    try:
        values = toml.read(path, _LARGEST)
    except OSError as error:
        raise SettingsError(f"Can't read {path} ({error.strerror})", "mend its permissions") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{path} isn't UTF-8", "save it in that encoding") from None
    except ValueError as error:
        raise SettingsError(
            f"{path} can't be read as TOML ({error})", 'write one setting a line, as in memory = "4G"'
        ) from None
    table = values.pop("zeish") if isinstance(values.get("zeish"), dict) else {}
    return {**values, **table}


def _apply(settings: Settings, values: Mapping[str, Any], source: str) -> None:
    for name, value in values.items():
        if not settings.has_trait(name):
            import difflib

            close = difflib.get_close_matches(name[:100].lower(), settings.trait_names(), 1)
            cure = f"did you mean `{close[0]}`?" if close else f"use {', '.join(settings.trait_names())}"
            raise SettingsError(f"In {source}, `{printable(name[:100])}` is no setting", cure)
        try:
            setattr(settings, name, value)
        except SettingsError as error:
            raise SettingsError(f"In {source}, {error.cause}", error.cure) from None


def _apply_user(settings: Settings, folder: Path) -> None:
    """The user's file. Its table `[projects."PATH"]` holds for the notebooks in and below that folder."""
    values, source = _read(user_file()), str(user_file())
    projects = values.pop("projects", {})
    _apply(settings, values, source)
    if not isinstance(projects, dict) or not all(
        isinstance(table, dict) and "\0" not in path and Path(os.path.expanduser(path)).is_absolute()
        for path, table in projects.items()
    ):
        raise SettingsError(
            f"In {source}, `projects` can't be read",
            'head each project\'s settings with its whole path in quotes, as in [projects."~/work/study"]',
        )
    by_folder = {Path(os.path.expanduser(path)).resolve(): table for path, table in projects.items()}
    for project in sorted(filter(folder.is_relative_to, by_folder)):
        _apply(settings, by_folder[project], source)


def _apply_project(settings: Settings, path: Path, warn: Callable[[str], None]) -> None:
    """A project's file may be a stranger's, so it can size the machine and narrow its access, but not widen it."""
    values, asked = _read(path), Settings()
    _apply(asked, values, str(path))
    for name in values:
        value = getattr(asked, name)
        if name in _SIZING or _NARROWING.get(name, ...) == value:
            setattr(settings, name, value)
        elif name == "workspace" and _WORKSPACES.index(value) < _WORKSPACES.index(settings.workspace):
            settings.workspace = value
        elif name == "envs" and all("=" in entry for entry in value):
            settings.envs = (*settings.envs, *value)
        elif value != getattr(settings, name):
            warn(
                f"`{name}` in {path} is ignored, as a project's file widens no access: set it in {user_file()}."
            )
