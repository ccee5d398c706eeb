"""Prints the public surface of whichever code is on the path, as a JSON tree. It starts no machine.

A key that starts with `=` is a fact about its parent, and any other key is a part of it. The arguments are
more `module:name` paths to look for.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import dis
import enum
import importlib
import inspect
import json
import re
import sys
import tomllib
from pathlib import Path
from unittest import mock

import zeish_kernel

KEPT_PATHS = [
    "zeish_guest:__name__",
    "zeish_provisioner.__main__:main",
    "zeish_provisioner.provisioner:ZeishProvisioner",
    "zeish_kernel.cli:main",
]
SETTING_WORDS = [
    *("auto", "firecracker", "qemu", "copy", "sync", "none", "contained", "trusted"),
    *("idle", "every", "off", "true", "false", "2", "1G"),
]
FORK_OPTIONS = ["--into a", "--jobs 2", "--timeout 2", "--from a", "--keep", "--collect a", "--on ray"]


def parameters(function):
    found = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        name, kind = parameter.name, parameter.kind
        if kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            found["*" if kind == parameter.VAR_POSITIONAL else "**"] = {}
            continue
        found[name] = {"=required": parameter.default is parameter.empty}
        if kind != parameter.KEYWORD_ONLY:
            found[name]["=position"] = position
        if kind != parameter.POSITIONAL_ONLY:
            found[name]["=by name"] = True
    return {"()": found, "=async": inspect.iscoroutinefunction(function)}


def is_public(name):
    protocols = ("enter", "exit", "aenter", "aexit", "iter", "aiter", "getitem")
    return not name.startswith("_") or name in (f"__{protocol}__" for protocol in protocols)


def is_ours(kind):
    return kind.__module__.startswith("zeish_")


def of_member(value):
    if isinstance(value, enum.Enum):
        return {"=value": value.value}
    return parameters(value) if inspect.isroutine(value) else {}


def of_class(kind):
    found = {}
    for base in kind.__mro__:
        if base.__name__ in (*zeish_kernel.__all__, "ZeishError", "Exception", "UserWarning", "str"):
            found[f"is a {base.__name__}"] = {}
        if is_ours(base):
            found |= {name: of_member(getattr(kind, name)) for name in vars(base) if is_public(name)}
            if inspect.isfunction(init := vars(base).get("__init__")):
                stored = (step.argval for step in dis.get_instructions(init) if step.opname == "STORE_ATTR")
                found = {name: {} for name in stored if is_public(name)} | found
    if issubclass(kind, zeish_kernel.SandboxException):
        found |= {"=code": kind.code, "=status_code": kind.status_code}
    if dataclasses.is_dataclass(kind):
        found |= {field.name: {} for field in dataclasses.fields(kind)}
    # Users get a sandbox or a command's handle from a method, so those constructors are private.
    if dataclasses.is_dataclass(kind) or kind is zeish_kernel.CommandExitException:
        found |= parameters(kind)
    return found


def of_instance(value):
    """With its parts, such as `files`, whose classes have no public name."""
    found = of_class(type(value))
    for name in filter(is_public, dir(value)):
        part = getattr(value, name)
        found[name] = of_instance(part) if is_ours(type(part)) else of_member(part)
    return found


def names():
    found = {}
    for name in zeish_kernel.__all__:
        value = getattr(zeish_kernel, name)
        found[name] = of_class(value) if inspect.isclass(value) else of_member(value)
        if isinstance(value, str):
            found[name]["=value"] = value
    return found


def instances():
    box = zeish_kernel.AsyncSandbox(mock.MagicMock())
    return {
        "AsyncSandbox": of_instance(box),
        "Sandbox": of_instance(zeish_kernel.Sandbox(box)),
        "AsyncSandbox.list()": of_instance(zeish_kernel.AsyncSandbox.list()),
        "Sandbox.list()": of_instance(zeish_kernel.Sandbox.list()),
    }


def defining_module(name):
    if module := getattr(getattr(zeish_kernel, name), "__module__", None):
        return module
    ours = (module for key, module in sys.modules.items() if key.startswith("zeish_kernel."))
    return next(one.__name__ for one in ours if re.search(rf"(?m)^{name}\b", Path(one.__file__).read_text()))


def paths():
    found = {}
    for path in [
        *(f"{defining_module(name)}:{name}" for name in zeish_kernel.__all__),
        *KEPT_PATHS,
        *sys.argv[1:],
    ]:
        module, name = path.split(":")
        with contextlib.suppress(ImportError, AttributeError):
            value = getattr(importlib.import_module(module), name)
            found[path] = {"=exported": name in zeish_kernel.__all__ and value is getattr(zeish_kernel, name)}
    return found


def entry_points():
    project = tomllib.loads((Path(zeish_kernel.__file__).parents[1] / "pyproject.toml").read_text())[
        "project"
    ]
    groups = {"scripts": project["scripts"], **project["entry-points"]}
    return {group: {name: {"=target": to} for name, to in points.items()} for group, points in groups.items()}


def settings():
    from zeish_kernel.errors import SettingsError
    from zeish_kernel.settings import Settings

    def takes(name, word):
        with contextlib.suppress(SettingsError):
            setattr(Settings(), name, word)
            return True
        return False

    # A setting that takes any text has no choices to lose.
    return {
        name: {word: {} for word in SETTING_WORDS if takes(name, word) and not takes(name, "no sense!")}
        for name in Settings.class_trait_names()
    }


def parser_for(*words):
    """The command builds its parser as it runs, and only the part that the first word needs."""
    from zeish_kernel.cli import main

    parse = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with parse as stopped, contextlib.suppress(SystemExit):
        main(words)
    return stopped.call_args.args[0]


def of_parser(parser):
    # `zeish snapshots` reads its own subcommands, and names them only in its usage.
    found = {word: {} for word in re.findall(rf"{parser.prog} ([a-z]+)", parser.usage or "")}
    position = 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            found |= {name: of_parser(subparser) for name, subparser in action.choices.items()}
        elif action.help != argparse.SUPPRESS:
            counts = {None: [1], "?": [0, 1], "*": [0, 1, 2], "+": [1, 2]}.get(action.nargs, [action.nargs])
            facts = {f"takes {count}": {} for count in counts} | {
                str(one): {} for one in action.choices or ()
            }
            position += not action.option_strings
            for name in action.option_strings or [f"argument {position}"]:
                found[name] = {"=required": action.required, **facts}
    return found


def commands():
    top = of_parser(parser_for())
    return {name: top[name] if name.startswith("-") else of_parser(parser_for(name))[name] for name in top}


def magics():
    from IPython.core.interactiveshell import InteractiveShell

    from zeish_guest.shell import fork_line
    from zeish_guest.shell.magics import install

    shell, found = InteractiveShell.instance(), {}
    install(shell)
    for kind, mark in (("line", "%"), ("cell", "%%")):
        for name, magic in shell.magics_manager.magics[kind].items():
            if getattr(magic, "__module__", "").startswith("zeish_"):
                usage = " ".join(re.findall(rf"(?m)^{mark}{name}\b(.*)", inspect.getdoc(magic) or ""))
                found[mark + name] = {word: {} for word in re.findall(r"-*\b[a-z]+", usage)}
    for option in FORK_OPTIONS:
        with contextlib.suppress(ValueError, KeyError):
            fork_line.parse(option, str)
            found["%%fork"][option.split()[0]] = {}
    return found


def of_schema(schema, root, *, request):
    """Only a request's fields can be required of a client."""
    if "$ref" in schema:
        target = root
        for step in schema["$ref"].split("/")[1:]:
            target = target[step]
        return of_schema(target, root, request=request)
    found = {f"may be {value}": {} for value in [schema.get("type"), *schema.get("enum", ())] if value}
    for other in schema.get("anyOf", ()):
        found |= of_schema(other, root, request=request)
    if "items" in schema:
        found["[]"] = of_schema(schema["items"], root, request=request)
    for name, field in schema.get("properties", {}).items():
        found[name] = of_schema(field, root, request=request)
        found[name]["=required"] = request and name in schema.get("required", ())
    return found


def of_operation(operation, document):
    def of_body(body, request):
        content = body.get("content", {}).items()
        return {media: of_schema(one["schema"], document, request=request) for media, one in content}

    found = {f"secret {name}": {} for scheme in operation["security"] for name in scheme}
    for one in operation.get("parameters", ()):
        schema = of_schema(one["schema"], document, request=True)
        found[f"{one['in']} {one['name']}"] = {"=required": one.get("required", False), **schema}
    body = operation.get("requestBody", {})
    found["request"] = {"=required": body.get("required", False), **of_body(body, True)}
    for status, answer in operation["responses"].items():
        shared = document["components"]["responses"].get(answer.get("$ref", "").rpartition("/")[2])
        found[status] = of_body(shared or answer, False)
    return found


def routes():
    from zeish_kernel.server import app, openapi

    service = mock.MagicMock()
    document = openapi.document(service.limits)
    # OpenAPI leaves out the metrics, the kernels' socket and itself.
    matchers = (rule.matcher for rule in app.application(service).wildcard_router.rules)
    patterns = (matcher.regex.pattern for matcher in matchers if hasattr(matcher, "regex"))
    found = {pattern: {} for pattern in patterns if "(" not in pattern}
    for path, methods in document["paths"].items():
        found |= {f"{name.upper()} {path}": of_operation(one, document) for name, one in methods.items()}
    return found


def tools():
    from zeish_kernel.mcp_server.tools import build

    listed = asyncio.run(build(mock.MagicMock()).list_tools())
    return {tool.name: of_schema(tool.input_schema, tool.input_schema, request=True) for tool in listed}


parts = (names, instances, paths, entry_points, settings, commands, magics, routes, tools)
print(json.dumps({part.__name__: part() for part in parts}))
