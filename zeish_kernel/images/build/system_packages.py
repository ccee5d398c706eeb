"""Installing with the image's own package manager."""

from collections.abc import Sequence

from zeish_kernel.images.build.build_env import BuildEnv

_APT = """
command -v apt-get > /dev/null || { echo 'the image has no apt-get'; exit 127; }
apt-get update
apt-get install --yes --no-install-recommends "$@"
apt-get clean
rm -rf /var/lib/apt/lists/*
"""
# Red Hat 8 and 9 keep `python3` at a version that is too old, and offer newer ones under other names.
_RPM = """
if {0} install -y python3.12; then ln -s /usr/bin/python3.12 /usr/local/bin/python3; else {0} install -y python3; fi
{0} clean all
"""
_PYTHON_FROM = {
    "apt-get": f"set -- python3 ca-certificates{_APT}",
    "apk": "apk add --no-cache python3",
    "dnf": _RPM.format("dnf"),
    "microdnf": _RPM.format("microdnf"),
    "pacman": "pacman -Sy --noconfirm python",
}
_FIRST_FOUND = 'for each; do command -v "$each" > /dev/null && echo "$each" && break; done'


def install_with_apt(build_env: BuildEnv, names: Sequence[str]) -> None:
    build_env.run(
        "Installing Debian packages",
        ["/bin/sh", "-ec", _APT, "sh", *names],
        "check the names, or use --run for another package manager",
    )


def supply_python(build_env: BuildEnv) -> None:
    """Install one, if the image has none and has a package manager that we know."""
    _, found = build_env.attempt(["/bin/sh", "-c", _FIRST_FOUND, "sh", "python3", "python", *_PYTHON_FROM])
    if script := _PYTHON_FROM.get(found.strip()):
        build_env.run(
            f"Installing Python with {found.strip()}, since the image has none",
            ["/bin/sh", "-ec", script],
            "install CPython 3.10 or later in a step of your own, or start from an image that has it",
        )
