"""A Debian system from its packages alone, as debootstrap makes one."""

from dataclasses import dataclass
from pathlib import Path

from zeish_kernel.base.addresses import without_login
from zeish_kernel.base.home import Home
from zeish_kernel.base.progress import Progress
from zeish_kernel.images.build.build_env import INPUTS, BuildEnv
from zeish_kernel.images.debian.archive import Archive
from zeish_kernel.images.debian.index import unpack
from zeish_kernel.images.tree import Tree
from zeish_kernel.indexes import index as indexes

_SCRIPT = f"""
mkdir -p /etc/dpkg/dpkg.cfg.d /var/lib/dpkg /usr/sbin
cat > /etc/dpkg/dpkg.cfg.d/zeish <<'END'
force-unsafe-io
path-exclude=/usr/share/doc/*
path-include=/usr/share/doc/*/copyright
path-exclude=/usr/share/info/*
path-exclude=/usr/share/locale/*
path-exclude=/usr/share/man/*/*
path-exclude=/usr/lib/python3*/EXTERNALLY-MANAGED
END
# There is no init system to start a package's services.
printf '#!/bin/sh\\nexit 101\\n' > /usr/sbin/policy-rc.d
chmod 755 /usr/sbin/policy-rc.d
touch /var/lib/dpkg/status
ln -s mawk /usr/bin/awk
dpkg --install --force-depends {INPUTS}/essential/base-passwd.deb
dpkg --install --force-depends {INPUTS}/essential/*.deb
dpkg --unpack --force-depends {INPUTS}/rest/*.deb
dpkg --configure --pending
printf '%s' "$1" > /etc/apt/sources.list.d/debian.sources
printf '127.0.0.1 localhost\\n::1 localhost\\n' > /etc/hosts
echo 'Acquire::Languages "none";' > /etc/apt/apt.conf.d/50zeish
find /usr/share/doc /usr/share/info /usr/share/locale /usr/share/man ! -type d ! -name copyright -delete
"""


@dataclass(frozen=True)
class Bootstrap:
    tree: Tree
    """The essential packages, unpacked but not set up: enough to run dpkg."""
    debs: dict[str, Path]
    sources: str

    def configure(self, build_env: BuildEnv) -> None:
        build_env.give(self.debs)
        build_env.run(
            "Installing Debian",
            ["/bin/sh", "-ec", _SCRIPT, "sh", self.sources],
            "the mirror may be in mid-update, so try again",
        )


def prepare(home: Home, names: tuple[str, ...], folder: Path, progress: Progress) -> Bootstrap:
    archive = Archive(home, progress)
    index = archive.index()
    essential = {package.name for package in index.closure([*index.essential, "mawk"])}
    packages = index.closure([*sorted(essential), *names])
    tree, debs = Tree(), {}
    files = archive.download(packages)
    progress("Unpacking Debian's essential packages")
    for package, file in zip(packages, files, strict=True):
        debs[f"{'essential' if package.name in essential else 'rest'}/{package.name}.deb"] = file
        if package.name in essential:
            unpack(file, tree, folder)
    sources = "\n".join(
        f"Types: deb\nURIs: {indexes.Index('apt', without_login(url)).recorded}\nSuites: {suite}\nComponents: main\n"
        "Signed-By: /usr/share/keyrings/debian-archive-keyring.gpg\n"
        for url, suite in archive.suites
    )
    return Bootstrap(tree, debs, sources)
