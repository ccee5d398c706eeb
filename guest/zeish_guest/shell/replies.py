"""Makes sure that ipykernel answers each request and goes idle, whatever the user's code has left behind."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from typing import Any

from jupyter_client.jsonutil import json_default

from zeish_guest import wire
from zeish_guest.shell import streams


def _packing_any_text(pack: Callable[[Any], bytes]) -> Callable[[Any], bytes]:
    """The stock packer raises at half a surrogate pair, which loses the whole message."""

    def pack_any(value: Any) -> bytes:
        try:
            return pack(value)
        except UnicodeEncodeError:
            return json.dumps(value, default=json_default, ensure_ascii=False).encode(errors="replace")

    return pack_any


def _skip_to(shell: Any, count: int) -> None:
    for _ in range(shell.execution_count, count):  # `In[N]` is the Nth entry
        shell.history_manager.input_hist_parsed.append("")
        shell.history_manager.input_hist_raw.append("")
        shell.execution_count += 1


def _answering(kernel: Any, handler: Callable[..., Any]) -> Callable[..., Any]:
    """ipykernel only logs a handler's error. It then flushes both streams, and sends no idle if that fails."""

    async def handle(stream: Any, ident: Any, request: dict[str, Any]) -> None:
        kind = request["header"]["msg_type"]
        try:
            streams.repair()
            _skip_to(kernel.shell, request.get("metadata", {}).get(wire.COUNT, 0))
            if inspect.isawaitable(result := handler(stream, ident, request)):
                await result
        except (Exception, KeyboardInterrupt) as error:
            if not kind.endswith("_request"):
                raise
            name, text = type(error).__name__, f"The kernel couldn't make its reply ({error})."
            content = {"ename": name, "evalue": text, "traceback": [f"\x1b[31m{name}\x1b[0m: {text}"]}
            reply: dict[str, Any] = {"status": "error", **content}
            if kind == "execute_request":
                kernel.session.send(kernel.iopub_socket, "error", content, request)
                reply["execution_count"] = kernel.shell.execution_count - 1
            kernel.session.send(stream, kind.replace("_request", "_reply"), reply, request, ident=ident)
        finally:
            streams.repair()

    return handle


def install(app: Any) -> None:
    kernel, shell = app.kernel, app.shell
    app.session.pack = _packing_any_text(app.session.pack)
    for handlers in (kernel.shell_handlers, kernel.control_handlers):
        handlers.update({kind: _answering(kernel, handler) for kind, handler in handlers.items()})
    # The streams are also flushed before a cell's value, its traceback and its reply.
    shell.events.register("post_execute", streams.repair)
    for owner, name in ((shell.displayhook, "finish_displayhook"), (shell, "_showtraceback")):
        setattr(owner, name, _after_repair(getattr(owner, name)))


def _after_repair(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        streams.repair()
        return method(*arguments, **options)

    return call
