"""The jupyter_client provisioner. The relay does the work; this hands it the kernelspec's settings."""

import json
import os
from typing import Any

from jupyter_client.provisioning.local_provisioner import LocalProvisioner

from zeish_kernel.kernelspec import RELAY, relay_argv
from zeish_kernel.settings import Settings

_SHUTDOWN_SECONDS = 60.0


class ZeishProvisioner(LocalProvisioner, Settings):  # type: ignore[metaclass]
    """Each setting is a trait, so `c.ZeishProvisioner.memory = "8G"` works as the kernelspec's `config` does."""

    def __init__(self, **traits: Any) -> None:
        # The relay checks the kernelspec's values, so that a mistake shows in the notebook and not in a log.
        own = {
            name: traits.pop(name)
            for name in ("kernel_id", "kernel_spec", "parent", "config")
            if name in traits
        }
        super().__init__(**own)
        self._from_spec = traits

    async def pre_launch(self, **kwargs: Any) -> dict[str, Any]:
        kwargs = await super().pre_launch(**kwargs)
        command = kwargs["cmd"]
        if RELAY not in command:
            # Any other command would run on the host: a stock kernelspec has been sent here on purpose.
            command = relay_argv(os.path.realpath(self.parent.connection_file))  # type: ignore[union-attr]
        configured = {
            name: getattr(self, name)
            for name in self.config.get(type(self).__name__, {})
            if name in Settings.class_trait_names()
        }
        kwargs["cmd"] = [*command, "--config", json.dumps({**configured, **self._from_spec})]
        return kwargs

    def get_shutdown_wait_time(self, recommended: float = 5.0) -> float:
        """The last files and a restart's disk are saved at shutdown. The relay exits as soon as they are."""
        return max(recommended, _SHUTDOWN_SECONDS)
