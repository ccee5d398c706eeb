"""Finding an image's Python, and what it can run."""

import json
import re
from dataclasses import dataclass

from zeish_kernel.errors import ImageError
from zeish_kernel.images.build import system_packages
from zeish_kernel.images.build.build_env import BuildEnv
from zeish_kernel.images.programs import last_words

OLDEST = (3, 10)

# It must parse on any Python, so that an old one is named as such.
_PROBE = """
import json, os, pkgutil, platform, sys, sysconfig
try:
    libc = os.confstr("CS_GNU_LIBC_VERSION") or ""
except (OSError, ValueError):
    libc = ""
try:
    from importlib.metadata import version
    ipykernel = version("ipykernel")
except Exception:
    ipykernel = ""
print("\\n" + json.dumps({
    "path": sys.executable,
    "version": list(sys.version_info[:3]),
    "implementation": platform.python_implementation(),
    "free_threaded": bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
    "libc": libc,
    "ipykernel": ipykernel,
    "modules": [m[1] for m in pkgutil.iter_modules() if m[1] in ("pip", "ipykernel", "cloudpickle")],
}))
"""


@dataclass(frozen=True)
class Interpreter:
    path: str
    version: tuple[int, ...]
    free_threaded: bool
    glibc: int | None
    """The x of glibc 2.x. None means musl."""
    modules: frozenset[str]
    """Which of pip, ipykernel and cloudpickle it has."""
    ipykernel: tuple[int, ...] = ()
    """Its first two numbers, if it gives any."""

    def pip_options(self) -> list[str]:
        """What makes another Python's pip choose wheels for this one."""
        if self.glibc is None:
            platforms = ["musllinux_1_2", "musllinux_1_1"]
        else:
            platforms = [f"manylinux_2_{minor}" for minor in range(self.glibc, 4, -1)] + ["manylinux2014"]
        abi = f"cp{self.version[0]}{self.version[1]}{'t' if self.free_threaded else ''}"
        options = [
            "--python-version",
            ".".join(map(str, self.version)),
            "--implementation",
            "cp",
            "--abi",
            abi,
        ]
        return options + [f"--platform={platform}_x86_64" for platform in platforms]

    def markers(self) -> dict[str, str]:
        """Its environment markers, as PEP 508 names them."""
        full = ".".join(map(str, self.version))
        return {
            "implementation_name": "cpython",
            "implementation_version": full,
            "os_name": "posix",
            "platform_machine": "x86_64",
            "platform_python_implementation": "CPython",
            "platform_release": "6.12",
            "platform_system": "Linux",
            "platform_version": "",
            "python_full_version": full,
            "python_version": full.rpartition(".")[0],
            "sys_platform": "linux",
        }


def find(build_env: BuildEnv, wanted: str | None) -> Interpreter:
    """The Python at `wanted`, or else the first on the image's PATH. An image with none gets its distribution's."""
    if not wanted:
        system_packages.supply_python(build_env)
    for program in [wanted] if wanted else ["python3", "python"]:
        status, output = build_env.attempt([program, "-c", _PROBE])
        if status == 0:
            return _parse(output)
    if wanted:
        raise ImageError(f"{wanted} doesn't run in the image ({last_words(output)})", "correct --python")
    raise ImageError(
        f"The image has no working Python on its PATH ({last_words(output)})",
        "name one with --python, or start from an image that has a Python or a package manager",
    )


def _parse(output: str) -> Interpreter:
    try:
        facts = json.loads(next(line for line in reversed(output.splitlines()) if line.startswith("{")))
        major, minor, micro = map(int, facts["version"])
        found = Interpreter(
            path=str(facts["path"]),
            version=(major, minor, micro),
            free_threaded=bool(facts["free_threaded"]),
            glibc=min(int(facts["libc"].split(".")[1]), 200) if facts["libc"] else None,
            modules=frozenset(facts["modules"]),
            ipykernel=tuple(map(int, re.findall(r"\d{1,6}", facts.get("ipykernel", ""))[:2])),
        )
        if not found.path.startswith("/") or not found.path.isprintable():
            raise ValueError
        implementation = last_words(facts["implementation"])
    except (StopIteration, ValueError, LookupError, TypeError, AttributeError):
        raise ImageError(
            f"The image's Python gave no usable answer ({last_words(output)})", "name another with --python"
        ) from None
    if found.version < OLDEST or implementation != "CPython":
        raise ImageError(
            f"The image's Python is {implementation} {major}.{minor}, and a kernel needs CPython "
            f"{OLDEST[0]}.{OLDEST[1]} or later",
            "start from a newer image, or name another with --python",
        )
    return found
