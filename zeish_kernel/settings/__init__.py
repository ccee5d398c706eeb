"""Settings: what they are, and where they come from."""

from zeish_kernel.settings.roots import project_root
from zeish_kernel.settings.sources import load
from zeish_kernel.settings.traits import Settings

__all__ = ["Settings", "load", "project_root"]
