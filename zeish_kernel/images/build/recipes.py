"""What to put in an image, and the images that come with this package."""

from dataclasses import dataclass
from pathlib import Path

from zeish_kernel.images.build.project import ProjectPlan


@dataclass(frozen=True)
class Recipe:
    """The steps run in the order of the fields."""

    base: str | None
    """What `--from` takes. None starts from Debian's packages."""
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

BUILT_IN = {"default": _DEFAULT, "desktop": _DESKTOP}
