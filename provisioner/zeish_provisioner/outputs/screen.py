"""Finds every part of a message that a frontend would render."""

from dataclasses import replace
from typing import Any

from zeish_kernel.kernel.message import Json, Message
from zeish_provisioner.outputs import bundles
from zeish_provisioner.outputs.widgets import Widgets


class Screen:
    """Applies the `outputs` setting to one kernel's messages."""

    def __init__(self, mode: str) -> None:
        self._trusted = mode == "trusted"
        self._widgets = Widgets()

    def __call__(self, message: Message) -> list[Message]:
        """What the clients may see of a message. The message itself is left as it was."""
        value = message.content.get("value")  # a step of a notebook's clone is another's code
        if self._trusted and not (isinstance(value, dict) and value.get("foreign")):
            return [message]
        if message.kind in ("comm_open", "comm_msg", "comm_close"):
            return self._widgets.screen(message)
        return [replace(message, content=_content(message.content))]


def _content(content: Json) -> Json:
    """Goes by fields and not by the message's type, as frontends do with replies."""
    content = bundles.within(content)
    if "payload" in content:  # the pager
        content["payload"] = [bundles.within(page) for page in bundles.objects(content["payload"])]
    if isinstance(values := content.get("user_expressions"), dict):
        content["user_expressions"] = {name: bundles.within(value) for name, value in values.items()}
    if isinstance(body := content.get("body"), dict):  # the debugger's rich view of a variable
        content["body"] = bundles.within(body)
    if isinstance(value := content.get("value"), dict) and "outputs" in value:  # a step's, for the panel
        outputs = [
            {**one, "content": bundles.within(one.get("content"))}
            for one in bundles.objects(value["outputs"])
        ]
        content["value"] = {**value, "outputs": outputs}
    if "help_links" in content:  # each becomes an entry of the Help menu
        content["help_links"] = [
            link for link in bundles.objects(content["help_links"]) if _on_web(link.get("url"))
        ]
    return content


def _on_web(url: Any) -> bool:
    return isinstance(url, str) and url.startswith(("https://", "http://"))
