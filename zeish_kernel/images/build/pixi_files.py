"""A pixi project's default environment, from its manifest and its lock. A fault is a ValueError with a clause."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from zeish_kernel.images.build.conda_files import CondaEnvironment, checked, lines, read_yaml
from zeish_kernel.indexes.host import pips_own

Table = dict[str, Any]
PLATFORM = "linux-64"
_PIP_OPTIONS = {
    "index-url": "--index-url",
    "extra-index-urls": "--extra-index-url",
    "find-links": "--find-links",
}


def _table(outer: Table, *path: str) -> Table:
    for key in path:
        outer = checked(dict, outer.get(key), f"`{key}`")
    return outer


def _merged(feature: Table, *path: str) -> Table:
    """With what it says for Linux on top."""
    targets = [_table(feature, "target", name) for name in ("unix", "linux", PLATFORM)]
    return {name: value for table in (feature, *targets) for name, value in _table(table, *path).items()}


def manifest(pixi: Table, pyproject: Table) -> CondaEnvironment:
    chosen = _table(pixi, "environments").get("default")
    options = chosen if isinstance(chosen, dict) else {"features": chosen}
    names = lines(options.get("features"), "features")
    features = [_table(pixi, "feature", name) for name in names] + [pixi] * (
        not options.get("no-default-feature")
    )
    settings = [*features, _table(pixi, "workspace"), _table(pixi, "project")]

    def pairs(*path: str) -> list[tuple[str, Any]]:
        return [pair for feature in features for pair in _merged(feature, *path).items()]

    def listed(value: Any, key: str) -> list[Any]:
        return [
            each.get(key) if isinstance(each, dict) else each
            for each in (value if isinstance(value, list) else [value])
        ]

    python = _table(pyproject, "project").get("requires-python", "*")
    groups = {
        **_table(pyproject, "project", "optional-dependencies"),
        **_table(pyproject, "dependency-groups"),
    }
    pip = [line for name in names for line in lines(groups.get(name), name)]
    for table in settings:
        for key, flag in _PIP_OPTIONS.items():
            pip += [
                f"{flag} {url}" for url in lines(listed(_table(table, "pypi-options").get(key), "url"), key)
            ]
    wanted = [
        (name, each if isinstance(each, dict) else {"version": each})
        for name, each in pairs("pypi-dependencies")
    ]
    scripts = [
        each
        for feature in features
        for each in lines(_merged(feature, "activation").get("scripts"), "scripts")
    ]
    exports = [f'export {shlex.quote(name)}="{text}"' for name, text in pairs("activation", "env")]
    return CondaEnvironment(
        lines(
            [
                *(each for table in settings for each in listed(table.get("channels"), "channel")),
                "nodefaults",
            ],
            "channels",
        ),
        lines([_conda_spec(*pair) for pair in (("python", python), *pairs("dependencies"))], "dependencies"),
        pip=lines([*pip, *(_requirement(*pair) for pair in wanted)], "pypi-dependencies"),
        pip_indexes=tuple(
            (checked(str, each["index"], "`index`"), _requirement(name, each))
            for name, each in wanted
            if "index" in each
        ),
        activation=lines(
            [*(f". {shlex.quote(f'./{script}')}" for script in scripts), *exports], "activation"
        ),
    )


def _conda_spec(name: str, wanted: Any) -> str:
    table = wanted if isinstance(wanted, dict) else {"version": wanted}
    if table.keys() & {"path", "git", "url"}:
        raise ValueError(f"`{name}` is no channel's package, and only pixi can build it")
    channel = f"{table['channel']}::" if "channel" in table else ""
    return (
        f"{channel}{name} {str(table.get('version', '*')).replace(' ', '')} {table.get('build', '')}".strip()
    )


def _requirement(name: str, wanted: Table) -> str:
    extras = f"[{','.join(lines(wanted['extras'], 'extras'))}]" if wanted.get("extras") else ""
    if "path" in wanted:
        return _local(str(wanted["path"])) + extras
    if "git" in wanted:
        revision = next((wanted[key] for key in ("rev", "tag", "branch") if key in wanted), "")
        return _from_git(name + extras, wanted["git"], revision, wanted.get("subdirectory"))
    if "url" in wanted:
        return f"{name}{extras} @ {wanted['url']}"
    return f"{name}{extras}{'' if wanted.get('version', '*') == '*' else wanted['version']}"


def _local(path: str) -> str:
    """A folder's code comes from the workspace."""
    return f"./{path}" if path.endswith((".whl", ".tar.gz", ".zip")) else f"-e ./{path}"


def _from_git(name: str, url: str, revision: str, folder: str | None) -> str:
    return (
        f"{name} @ git+{url}{f'@{revision}' if revision else ''}{f'#subdirectory={folder}' if folder else ''}"
    )


def lock(path: Path, unlocked: CondaEnvironment) -> CondaEnvironment | None:
    """None if it was made only for other platforms."""
    document = read_yaml(path)
    by_platform = _table(document, "environments", "default", "packages")
    described = [
        checked(dict, each, "a platform") for each in checked(list, document.get("platforms"), "`platforms`")
    ]
    described.sort(key=lambda each: "__cuda" in str(each.get("virtual-packages")))  # a machine has no GPU
    names = [str(each.get("name")) for each in described if each.get("subdir", each.get("name")) == PLATFORM]
    if not (platform := next((name for name in (*names, PLATFORM) if name in by_platform), None)):
        return None
    packages = (
        checked(dict, each, "a package") for each in checked(list, document.get("packages"), "`packages`")
    )
    facts = {str(each.get("conda") or each.get("pypi") or each.get("url")): each for each in packages}
    conda, pip = [], []
    for entry in (
        checked(dict, each, "a package") for each in checked(list, by_platform[platform], "`packages`")
    ):
        known = facts.get(url := checked(str, entry.get("conda") or entry.get("pypi"), "a URL"), {})
        name, version, checksum = (
            checked(str, known.get(key), f"`{key}`") for key in ("name", "version", "sha256")
        )
        if "pypi" in entry:
            pip.append(_locked_requirement(url, name, version, checksum))
        elif url.startswith(("http://", "https://")):
            conda.append(f"{url}#{checksum}" if checksum else url)
        else:
            raise ValueError(f"{str(entry)[:80]} is no channel's package, and only pixi can build it")
    return replace(unlocked, locked=tuple(conda), pip=tuple(pip), pip_indexes=())


def _locked_requirement(url: str, name: str, version: str, checksum: str) -> str:
    """What is on pip's own index comes from the user's. Any other name could be a stranger's there."""
    parts = urlsplit(url.removeprefix("direct+").removeprefix("git+"))
    if not parts.scheme:
        return _local(url)
    if url.startswith("git+"):
        (folder,) = parse_qs(parts.query).get("subdirectory", [""])[:1]
        return _from_git(name, parts._replace(query="", fragment="").geturl(), parts.fragment, folder)
    if version and url.startswith(pips_own()):
        return f"{name}=={version}"
    return (
        f"{name} @ {parts._replace(fragment=f'sha256={checksum}' if checksum else parts.fragment).geturl()}"
    )
