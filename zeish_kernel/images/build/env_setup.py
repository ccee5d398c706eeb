"""Choosing a build environment, and giving its steps what they need to reach the host's package mirrors."""

import ast
import os
import ssl
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import certifi

from zeish_kernel.base import host_packages
from zeish_kernel.base.addresses import endpoint
from zeish_kernel.base.home import Home
from zeish_kernel.base.programs import which
from zeish_kernel.base.progress import Progress
from zeish_kernel.errors import HostError, SettingsError
from zeish_kernel.images import linux
from zeish_kernel.images.build import bubblewrap
from zeish_kernel.images.build.build_env import INPUTS, BuildEnv
from zeish_kernel.images.build.proxy import Proxy
from zeish_kernel.images.build.vm import Vm
from zeish_kernel.images.debian import mirrors
from zeish_kernel.images.tree import Tree

_CA = f"{INPUTS}/ca.pem"
_CA_VARIABLES = ("SSL_CERT_FILE", "PIP_CERT", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO")
_APT_CONF = f"""
APT::Sandbox::User "root";
Acquire::http::Pipeline-Depth "0";
Acquire::https::CaInfo "{_CA}";
"""
_PIPS_OWN_INDEX = """
from pip._internal.models.index import PyPI
print(PyPI.simple_url, "https://" + PyPI.file_storage_domain)
"""


def open_one(home: Home, tree: Tree, env: Mapping[str, str], folder: Path, progress: Progress) -> BuildEnv:
    """A build environment whose root is `tree`. The caller closes it."""
    pip = _pip_indexes()
    urls = [*mirrors.configured(), *" ".join([*pip.values(), _ask_python("-c", _PIPS_OWN_INDEX)]).split()]
    serve = Proxy({endpoint(url) for url in urls}, progress).serve
    (folder / "apt.conf").write_text(_APT_CONF)
    (folder / "ca.pem").write_text(_trusted_certificates())
    build_env: BuildEnv
    if _needs_vm(progress):
        build_env = Vm(tree, folder, linux.ensure(home, progress), serve, progress)
    else:
        build_env = bubblewrap.Bubblewrap(tree, folder, serve, progress)
    proxies = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
    build_env.env = {
        **pip,
        **env,
        **dict.fromkeys(_CA_VARIABLES, _CA),
        **dict.fromkeys(proxies, f"http://{build_env.proxy}"),
        "no_proxy": "localhost,127.0.0.1",
        "HOME": "/root",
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


def _pip_indexes() -> dict[str, str]:
    """The host's network indexes, without their logins, as pip's environment variables."""
    settings = dict(line.split("=", 1) for line in _ask_python("-m", "pip", "config", "list").splitlines())
    found = {}
    for option in ("index-url", "extra-index-url"):
        for section in ("global", "install", ":env:"):  # The strongest comes last.
            urls = ast.literal_eval(settings.get(f"{section}.{option}", "''")).split()
            if remote := [mirrors.without_login(url) for url in urls if url.startswith("http")]:
                found[f"PIP_{option.upper().replace('-', '_')}"] = " ".join(remote)
    return found


def _ask_python(*arguments: str) -> str:
    done = subprocess.run([sys.executable, "-P", *arguments], capture_output=True, text=True)
    return "" if done.returncode else done.stdout


def _trusted_certificates() -> str:
    """What the host trusts, a company's CA included. Going through `ssl` leaves out any private key."""
    context = ssl.create_default_context()
    if not context.get_ca_certs():
        context.load_verify_locations(certifi.where())
    return "".join(map(ssl.DER_cert_to_PEM_cert, context.get_ca_certs(binary_form=True)))
