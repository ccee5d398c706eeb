"""A kernel's command, from the kernelspecs in the image."""

from __future__ import annotations

import glob
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from zeish_guest.sandboxd.calls import Refused

_PREFIXES = (sys.prefix, "/usr/local", "/usr")
_IPYKERNEL = ["python", "-m", "ipykernel_launcher", "-f", "{connection_file}"]
_OWN_PYTHON = ("python", "python3", f"python3.{sys.version_info.minor}")


@dataclass(frozen=True)
class Kernelspec:
    argv: list[str]
    env: dict[str, str]
    python: list[str]
    """For a stock ipykernel, which gets the magics: its interpreter with its flags. Otherwise empty."""
    interrupt_by_message: bool = False

    def arguments(self, connection_file: str) -> list[str]:
        """The whole command, or for a stock ipykernel what follows its module's name."""
        return [word.replace("{connection_file}", connection_file) for word in self.argv]


def _installed() -> Iterator[tuple[str, Kernelspec]]:
    for prefix in _PREFIXES:
        paths = glob.glob(f"{prefix}/share/jupyter/kernels/*/kernel.json")
        for path in sorted(paths, key=lambda path: ("/python3/" not in path, path)):
            try:
                with open(path, encoding="utf-8-sig") as file:
                    spec = json.load(file)
                argv = [word.replace("{resource_dir}", os.path.dirname(path)) for word in spec["argv"]]
                by_message = spec.get("interrupt_mode") == "message"
                yield spec["language"].lower(), _parse(argv, dict(spec.get("env") or {}), by_message)
            except (OSError, ValueError, LookupError, TypeError, AttributeError):
                continue  # Jupyter passes over a broken one too


def languages() -> list[str]:
    return sorted({"python", *(language for language, _ in _installed())})


def find(language: str) -> Kernelspec:
    """The image's first kernelspec for a language. As in Jupyter, Python has one even with no file."""
    if found := next((spec for name, spec in _installed() if name == language), None):
        return found
    if language == "python":
        return _parse(_IPYKERNEL, {}, False)
    raise Refused(
        f"The image has no kernel for {language!r}: use {', '.join(languages())}, or an image that has one, "
        "as `interpreter` does for javascript, typescript, r and bash.",
        "ValueError",
    )


def _parse(argv: list[str], env: dict[str, str], by_message: bool) -> Kernelspec:
    program, *words = argv
    for at in range(len(words)):
        if words[at] == "-m" and words[at + 1] in ("ipykernel_launcher", "ipykernel"):
            # An environment that was built in another place keeps that place in its kernelspec.
            if program in _OWN_PYTHON or (os.path.isabs(program) and not os.path.exists(program)):
                program = sys.executable
            return Kernelspec(words[at + 2 :], env, [program, "-Xfrozen_modules=off", *words[:at]])
    return Kernelspec(argv, env, [], by_message)
