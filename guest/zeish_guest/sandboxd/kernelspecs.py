"""A kernel's command, from the kernelspecs in the image."""

from __future__ import annotations

import glob
import json
import os
import sys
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

    def arguments(self, connection_file: str) -> list[str]:
        """The whole command, or for a stock ipykernel what follows its module's name."""
        return [word.replace("{connection_file}", connection_file) for word in self.argv]


def find(language: str) -> Kernelspec:
    """The image's first kernelspec for a language. As in Jupyter, Python has one even with no file."""
    for prefix in _PREFIXES:
        paths = glob.glob(f"{prefix}/share/jupyter/kernels/*/kernel.json")
        for path in sorted(paths, key=lambda path: ("/python3/" not in path, path)):
            try:
                with open(path, encoding="utf-8-sig") as file:
                    spec = json.load(file)
                if spec["language"].lower() == language:
                    folder = os.path.dirname(path)
                    argv = [word.replace("{resource_dir}", folder) for word in spec["argv"]]
                    return _parse(argv, dict(spec.get("env") or {}))
            except (OSError, ValueError, LookupError, TypeError, AttributeError):
                continue  # Jupyter passes over a broken one too
    if language == "python":
        return _parse(_IPYKERNEL, {})
    raise Refused(f"The image has no kernelspec for {language!r}.", "ValueError")


def _parse(argv: list[str], env: dict[str, str]) -> Kernelspec:
    program, *words = argv
    for at in range(len(words)):
        if words[at] == "-m" and words[at + 1] in ("ipykernel_launcher", "ipykernel"):
            # An environment that was built in another place keeps that place in its kernelspec.
            if program in _OWN_PYTHON or (os.path.isabs(program) and not os.path.exists(program)):
                program = sys.executable
            return Kernelspec(words[at + 2 :], env, [program, "-Xfrozen_modules=off", *words[:at]])
    return Kernelspec(argv, env, [])
