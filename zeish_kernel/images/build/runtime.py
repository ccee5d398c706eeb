"""What a container runtime adds to an image, and programs count on."""

import stat

from zeish_kernel.images.accounts import Account
from zeish_kernel.images.build.build_env import SYSTEM_FOLDERS
from zeish_kernel.images.tree import Node, Tree

ENV = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "LANG": "C.UTF-8",
    # The machine is the user's own environment, so `%pip install` may change its system Python.
    "PIP_BREAK_SYSTEM_PACKAGES": "1",
    "PIP_ROOT_USER_ACTION": "ignore",
}
_FOLDERS = {"tmp": 0o1777, "root": 0o700, "run": 0o755, "etc": 0o755}
_HOSTS = "127.0.0.1 localhost zeish\n::1 localhost\n"
_SUDO = (
    'Defaults env_keep += "*_proxy *_PROXY *_CA_* *_CAINFO SSL_CERT_FILE PIP_* APT_CONFIG DEBIAN_FRONTEND"\n'
)


def add_folders(tree: Tree) -> list[str]:
    """Returns those that it made."""
    top = tree.root.children
    made = {name: mode for name, mode in _FOLDERS.items() if tree.get(name) is None}
    for name in SYSTEM_FOLDERS:
        # bubblewrap would follow a link at a mount point while it still sees the host.
        if name in top and top[name].is_folder:
            top[name].children = {}
        else:
            made[name] = 0o755
    top.update((name, Node(stat.S_IFDIR, mode)) for name, mode in made.items())
    return list(made)


def lent_files(tree: Tree, user: Account) -> dict[str, tuple[str, int]]:
    """The text and mode of files that a RUN sees and the image doesn't keep."""
    files = {"/etc/hosts": (_HOSTS, 0o644)}
    if user.uid and tree.get("etc/sudoers.d"):
        # A step's only network is the proxy that its variables name.
        files["/etc/sudoers.d/zeish-build"] = _SUDO, 0o440
    return files
