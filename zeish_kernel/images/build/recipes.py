"""What to put in an image, and the images that come with this package."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

from zeish_kernel.images.build.project import ProjectPlan
from zeish_kernel.images.dockerfile.reading import Dockerfile


@dataclass(frozen=True)
class Recipe:
    """The steps run in the order of the fields."""

    base: str | Dockerfile | None
    """What `--from` or `--dockerfile` takes. None starts from Debian's packages."""
    apt: tuple[str, ...] = ()
    mirror: str | None = None
    """A host Python whose packages to install at the same versions, but for those in `without`."""
    without: tuple[str, ...] = ()
    pip: tuple[str, ...] = ()
    requirements: tuple[Path, ...] = ()
    project: ProjectPlan | None = None
    pins: tuple[str, ...] = ()
    """Exact versions that a guest named. Only the image's own pip sees them, and it adds no dependency."""
    run: tuple[str, ...] = ()
    python: str | None = None
    """The guest path of the Python to use, where the first on the image's PATH is not the one."""


DEBIAN_PACKAGES = (
    *("apt", "ca-certificates", "debian-archive-keyring", "mawk", "netbase", "tzdata"),
    *("python3", "python3-venv", "python-is-python3", "libstdc++6", "libgomp1"),
    *("curl", "git", "iproute2", "less", "passwd", "procps", "unzip", "xz-utils"),
)

_DEFAULT = Recipe(
    base=None,
    pip=(
        *("ipykernel>=7,<8", "cloudpickle", "ipywidgets", "jinja2", "nbformat", "tqdm"),
        *("numpy", "pandas", "pyarrow", "matplotlib", "plotly", "scikit-learn"),
        *("requests", "seaborn", "openpyxl", "sympy", "beautifulsoup4", "pytest"),
    ),
    run=(
        "mkdir -p /home/user",
        # Scanning fonts takes an emulated guest many seconds. The cache is under whichever is HOME.
        "for home in /root /home/user; do HOME=$home python -c 'import matplotlib.font_manager'; done",
    ),
)

_DESKTOP = Recipe(
    base="default",
    apt=("xvfb", "xauth", "openbox", "xdotool", "xterm", "x11-apps", "x11-utils", "fonts-dejavu-core"),
    pip=("pillow",),
)


def _deno_kernelspec(language: str) -> str:
    """A command that writes it. Deno runs both languages, and its own installer names only TypeScript."""
    spec = {
        "argv": ["deno", "jupyter", "--kernel", "--conn", "{connection_file}"],
        "display_name": f"Deno ({language})",
        "language": language,
        "interrupt_mode": "message",
        "env": {"NO_COLOR": "1", "DENO_NO_UPDATE_CHECK": "1", "DENO_TLS_CA_STORE": "system"},
    }
    folder = f"/usr/local/share/jupyter/kernels/{language}"
    return f"mkdir -p {folder} && echo {shlex.quote(json.dumps(spec))} > {folder}/kernel.json"


_INTERPRETER = Recipe(
    base="default",
    apt=("sudo", "gcc", "libc6-dev", "make", "jq", "nodejs", "npm", "r-cran-irkernel"),
    pip=("bash_kernel", "deno", "e2b-charts"),
    run=(
        "rm -r /home/user && useradd --no-create-home --shell /bin/bash user && install -d -o user -g user /home/user",
        "echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/user && chmod 440 /etc/sudoers.d/user",
        "rm /usr/bin/xdg-open",  # it comes with R, and Pillow's `show` would use it in place of the cell's output
        "python -m bash_kernel.install --prefix /usr/local",
        _deno_kernelspec("javascript"),
        _deno_kernelspec("typescript"),
    ),
)

BUILT_IN = {"default": _DEFAULT, "desktop": _DESKTOP, "interpreter": _INTERPRETER}
