"""The messages that a frontend sends and jupyter_client has no method for."""

from zeish_kernel.base.deadlines import patience


def send(kernel, kind, content, *, subshell=None, buffers=()):
    message = kernel.client.session.msg(kind, content)
    message["buffers"] = list(buffers)
    if subshell:
        message["header"]["subshell_id"] = subshell
    kernel.client.session.send(kernel.client.shell_channel.socket, message, buffers=list(buffers))
    return message["msg_id"]


def control(kernel, kind, content=None):
    message = kernel.client.session.msg(kind, content or {})
    kernel.client.control_channel.send(message)
    while True:
        reply = kernel.client.get_control_msg(timeout=patience(120))
        if reply["parent_header"]["msg_id"] == message["msg_id"]:
            return reply["content"]


def panel(kernel, op, **fields):
    """The answer to a request of the JupyterLab extension's, or the text of its error."""
    reply = control(kernel, "zeish_request", {"op": op, **fields})
    return reply["value"] if reply["status"] == "ok" else reply["evalue"]


def until_idle(kernel, request):
    """Everything that a comm message, which has no reply, brought on iopub."""

    def ours(message):
        return message["parent_header"].get("msg_id") == request

    kernel.until(lambda m: ours(m) and m["content"].get("execution_state") == "idle")
    return list(filter(ours, kernel.heard))
