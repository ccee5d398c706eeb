"""Output is a way out of the machine: JupyterLab runs a fresh output's scripts with the user's rights."""

from zeish_provisioner.outputs.screen import Screen

__all__ = ["Screen"]
