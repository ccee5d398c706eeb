"""Choosing a build environment, and giving its steps what they need to reach the host's package mirrors."""

import os
import tempfile
from pathlib import Path

from zeish_kernel.base import authorities, host_packages
from zeish_kernel.base.home import Home
from zeish_kernel.base.programs import which
from zeish_kernel.base.progress import Progress
from zeish_kernel.errors import HostError, SettingsError
from zeish_kernel.images import linux
from zeish_kernel.images.build import bubblewrap
from zeish_kernel.images.build.build_env import INPUTS, BuildEnv
from zeish_kernel.images.build.proxy import Proxy
from zeish_kernel.images.build.vm import Vm
from zeish_kernel.images.tree import Tree
from zeish_kernel.indexes.host import HostIndexes

_CA = f"{INPUTS}/ca.pem"
_CA_VARIABLES = (
    *authorities.VARIABLES,
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "MAMBA_SSL_VERIFY",
    "NODE_EXTRA_CA_CERTS",
)
_APT_CONF = f"""
APT::Sandbox::User "root";
Acquire::http::Pipeline-Depth "0";
Acquire::https::CaInfo "{_CA}";
"""


def open_one(
    home: Home,
    tree: Tree,
    host: HostIndexes,
    folder: Path,
    progress: Progress,
    *,
    in_machine: bool = False,
) -> BuildEnv:
    """A build environment whose root is `tree`. The caller closes it."""
    pip = {
        f"PIP_{name.upper().replace('-', '_')}": " ".join(urls) for name, urls in host.pip_options().items()
    }
    serve = Proxy(host, progress).serve
    (folder / "apt.conf").write_text(_APT_CONF)
    (folder / "ca.pem").write_text(authorities.with_public(host.authorities()))
    build_env: BuildEnv
    own = Path(tempfile.mkdtemp(dir=folder))
    if in_machine or _needs_vm(progress):
        build_env = Vm(tree, own, linux.ensure(home, progress), serve, progress)
    else:
        build_env = bubblewrap.Bubblewrap(tree, own, serve, progress)
    proxies = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
    build_env.indexes = host
    build_env.defaults = pip
    build_env.overrides = {
        **dict.fromkeys(_CA_VARIABLES, _CA),
        **dict.fromkeys(proxies, f"http://{build_env.proxy}"),
        "no_proxy": "localhost,127.0.0.1",
        "APT_CONFIG": f"{INPUTS}/apt.conf",
        "DEBIAN_FRONTEND": "noninteractive",
        "PIP_NO_CACHE_DIR": "1",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    }
    try:
        build_env.give({name: folder / name for name in ("apt.conf", "ca.pem")})
    except BaseException:
        build_env.close()
        raise
    return build_env


def _needs_vm(progress: Progress) -> bool:
    choice = os.environ.get("ZEISH_IMAGE_BUILDER") or "auto"
    if choice not in ("auto", "bubblewrap", "vm"):
        raise SettingsError(f"ZEISH_IMAGE_BUILDER is {choice!r}", "set it to auto, bubblewrap or vm")
    if choice == "vm":
        return True
    obstacle = bubblewrap.obstacle()
    if obstacle and choice == "bubblewrap":
        raise HostError(
            f"bubblewrap can't run here ({obstacle})", "unset ZEISH_IMAGE_BUILDER to build in a VM"
        )
    if obstacle and not which(host_packages.QEMU.name):
        raise HostError(
            f"bubblewrap can't run here ({obstacle}), so an image is built in a VM, and this host has no QEMU",
            host_packages.cure([host_packages.QEMU]),
        )
    if obstacle:
        progress(f"Building in a VM, which is slow without KVM, because bubblewrap can't run ({obstacle})")
    return obstacle is not None
