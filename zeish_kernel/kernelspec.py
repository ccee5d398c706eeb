"""The kernelspec: how Jupyter is told to start a relay."""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

RELAY = "zeish_provisioner"
_LOGOS = Path(__file__).with_name("logos")


def relay_argv(connection_file: str) -> list[str]:
    # -P keeps the notebook's folder, which a guest may write to, off the relay's import path.
    return [sys.executable, "-P", "-m", RELAY, "-f", connection_file]


def spec(display_name: str, config: dict[str, Any]) -> dict[str, Any]:
    return {
        "argv": relay_argv("{connection_file}"),
        "display_name": display_name,
        "language": config.get("language", "python"),
        "interrupt_mode": "message",
        "metadata": {
            "debugger": config.get("language", "python") == "python",
            "supported_encryption": ["curve"],
            "kernel_provisioner": {"provisioner_name": "zeish", "config": config},
        },
    }


def exists(name: str) -> bool:
    from jupyter_client.kernelspec import KernelSpecManager

    return name.lower() in KernelSpecManager().find_kernel_specs()


def settings_of(name: str) -> dict[str, Any]:
    """Empty if there is no such kernelspec."""
    from jupyter_client.kernelspec import KernelSpecManager

    metadata = KernelSpecManager().get_kernel_spec(name).metadata if exists(name) else {}
    return dict(metadata.get("kernel_provisioner", {}).get("config", {}))


def install(name: str, content: dict[str, Any], *, prefix: str | None = None) -> Path:
    """Install for this user, or under `prefix`. Returns the kernelspec's folder."""
    from jupyter_client.kernelspec import KernelSpecManager

    with tempfile.TemporaryDirectory() as draft:
        Path(draft).chmod(0o755)
        for logo in _LOGOS.glob("logo-*"):
            shutil.copyfile(logo, Path(draft, logo.name))
        folder = Path(KernelSpecManager().install_kernel_spec(draft, name, user=not prefix, prefix=prefix))
    file = folder / "kernel.json"
    # With no provisioner to pass them on, as in VS Code, the relay reads the settings from this same file.
    file.write_text(json.dumps({**content, "argv": [*content["argv"], "--spec", str(file)]}, indent=2) + "\n")
    return folder
