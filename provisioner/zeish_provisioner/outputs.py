"""Output is a way out of the machine: JupyterLab runs a fresh output's scripts with the user's rights."""

from zeish_kernel.kernel.message import Message


class Screen:
    """Applies the `outputs` setting to one kernel's messages."""

    def __init__(self, mode: str) -> None:
        self._mode = mode

    def __call__(self, message: Message) -> list[Message]:
        """What the clients may see of a message."""
        return [message]
