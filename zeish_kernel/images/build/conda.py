"""Makes a conda environment with micromamba, in the confined builder."""

import json

from zeish_kernel.errors import ImageError
from zeish_kernel.images.build.build_env import BuildEnv
from zeish_kernel.images.build.conda_files import CondaEnvironment
from zeish_kernel.images.programs import last_words
from zeish_kernel.indexes.conda import FORGE, Channels

PREFIX = "/opt/project-env"
_SCRATCH = "/tmp/zeish-conda"
# micromamba is a conda package itself. This library is on pip's index, and can fetch one.
_FETCHER = "py-rattler~=0.30.0"
_FETCH = f"""
import asyncio, shutil, sys
sys.path.insert(0, "{_SCRATCH}/fetcher")
import rattler

async def fetch(channel):
    gateway, host = rattler.Gateway(cache_dir="{_SCRATCH}/lists"), rattler.VirtualPackage.detect()
    records = await rattler.solve([channel], ["micromamba>=2"], gateway=gateway, virtual_packages=host)
    await rattler.install(records, "{_SCRATCH}/own", cache_dir="{_SCRATCH}/files", show_progress=False)

asyncio.run(fetch(sys.argv[1]))
shutil.copy("{_SCRATCH}/own/bin/micromamba", "/usr/local/bin")
"""
# A machine has no GPU, and may have an older CPU than the host's.
_MICROMAMBA = (
    "env",
    f"MAMBA_ROOT_PREFIX={_SCRATCH}",
    "CONDA_OVERRIDE_CUDA=",
    "CONDA_OVERRIDE_ARCHSPEC=x86_64_v2",
)
_PRINT_VARIABLES = "import json, os; print(); print(json.dumps(dict(os.environ)))"
_OF_THE_SHELL = (
    "_",
    "PWD",
    "OLDPWD",
    "SHLVL",
    "PS1",
    "LC_CTYPE",
    "MAMBA_",
    "CONDA_OVERRIDE_",
    "CONDA_BACKUP_",
)


def create(
    build_env: BuildEnv, python: str, wanted: CondaEnvironment, channels: Channels, source: str
) -> None:
    """`python` is the image's, with pip. Steps run in the project, and from here on have the environment active."""

    def address(channel: str) -> str:
        return channels.address(channel, build_env.indexes)

    if build_env.attempt(["/bin/sh", "-c", "command -v micromamba"])[0]:
        pip = [python, "-m", "pip", "install", "--no-compile", "--target", f"{_SCRATCH}/fetcher", _FETCHER]
        build_env.run("Getting micromamba", pip, "check pip's index with `pip config list`")
        build_env.run(
            "Getting micromamba",
            [python, "-c", _FETCH, address(FORGE)],
            f"check that {FORGE} can be reached, or name its mirror in ~/.condarc",
        )
    command = [*_MICROMAMBA, *([f"CONDA_CHANNEL_ALIAS={address(channels.alias)}"] if channels.alias else [])]
    command += ["micromamba", "create", "--yes", "--no-rc", "--no-pyc", "--prefix", PREFIX]
    if wanted.locked:
        places = (url.rsplit("/", 2) for url in wanted.locked)
        lines = ["@EXPLICIT", *("/".join([address(channel), *rest]) for channel, *rest in places)]
    else:
        command += [
            "--override-channels",
            *(f"--channel={address(each)}" for each in channels.chosen(wanted.channels)),
        ]
        parts = (spec.rpartition("::") for spec in wanted.specs)
        lines = [
            f"{address(channels.chosen([name, 'nodefaults'])[0])}::{spec}" if name else spec
            for name, _, spec in parts
        ]
        lines += ["python", "pip"]
    build_env.run(
        "Installing the project's conda packages",
        [*command, "--file", build_env.write(f"{_SCRATCH}/packages.txt", lines)],
        f"check {source}. One that was exported on another system needs `conda env export --from-history`",
    )
    build_env.extend_image_env(_activated(build_env, python, wanted.activation))
    build_env.run("Removing conda's downloads", ["rm", "-rf", _SCRATCH], "check that the host has room")


def _activated(build_env: BuildEnv, python: str, more: tuple[str, ...]) -> dict[str, str]:
    """What activation sets, such as PATH, PROJ_DATA and JAVA_HOME."""
    first = 'eval "$(micromamba shell activate --no-rc --shell bash --prefix "$0")" || exit; PIXI_PROJECT_ROOT=$PWD'
    activate = "\n".join([first, *more, 'exec "$@"'])
    status, output = build_env.attempt(
        [*_MICROMAMBA, "bash", "-c", activate, PREFIX, python, "-c", _PRINT_VARIABLES]
    )
    try:
        found = json.loads(output.splitlines()[-1]).items()
        if status or not all(isinstance(text, str) and "\0" not in name + text for name, text in found):
            raise ValueError
    except (ValueError, LookupError, AttributeError, RecursionError):
        cure = "remove the package whose activation script fails"
        raise ImageError(f"The conda environment can't be activated ({last_words(output)})", cure) from None
    return {
        name: text
        for name, text in found
        if build_env.env.get(name) != text and not name.startswith(_OF_THE_SHELL)
    }
