"""Every way that a Jupyter program starts a kernel ends in a machine."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import zmq
from jupyter_client import AsyncKernelManager, BlockingKernelClient
from jupyter_client.connect import write_connection_file
from jupyter_client.kernelspec import get_kernel_spec

from zeish_kernel.base.deadlines import patience

pytestmark = pytest.mark.full

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
WHERE = f"print(open('{BOOT_ID}').read())"


def assert_in_a_machine(printed):
    assert len(printed.strip()) == 36
    assert printed.strip() != BOOT_ID.read_text().strip()


def collect(into):
    return lambda message: into.append(message["content"].get("text", ""))


def test_restart_keeps_the_ports_and_the_client(kernel):
    assert_in_a_machine(kernel.run(WHERE).stdout)
    kernel.run("x = 1; open('/var/tmp/kept', 'w').write('on disk')")
    ports, client = kernel.manager.get_connection_info(), kernel.client
    kernel.restart()
    assert kernel.manager.get_connection_info() == ports
    assert kernel.client is client
    assert kernel.value("'x' in dir(), open('/var/tmp/kept').read()") == (False, "on disk")


async def test_the_async_manager_runs_interrupts_and_shuts_down(template, tmp_path):
    manager = AsyncKernelManager(kernel_name="zeish")
    await manager.start_kernel(cwd=str(tmp_path))
    client, printed = manager.client(), []
    try:
        client.start_channels()
        await client.wait_for_ready(timeout=patience(120))
        await client.execute_interactive(WHERE, output_hook=collect(printed), timeout=patience(60))
        assert_in_a_machine("".join(printed))
        client.execute("import time; print('asleep', flush=True); [time.sleep(1) for _ in range(3600)]")
        while (await client.get_iopub_msg(timeout=patience(60)))["msg_type"] != "stream":
            pass
        await manager.interrupt_kernel()
        assert (await client.get_shell_msg(timeout=patience(60)))["content"]["ename"] == "KeyboardInterrupt"
    finally:
        client.stop_channels()
        await manager.shutdown_kernel()
    assert not await manager.is_alive()


def test_ipc_transport(launch, tmp_path_factory):
    address = tmp_path_factory.mktemp("ipc") / "k"
    kernel = launch(manager={"transport": "ipc", "ip": str(address)})
    assert Path(f"{address}-{kernel.manager.shell_port}").is_socket()
    assert_in_a_machine(kernel.run(WHERE).stdout)


@pytest.mark.skipif(not zmq.has("curve"), reason="this libzmq has no CurveZMQ")
def test_curve_admits_only_a_client_with_the_key(launch):
    kernel = launch(manager={"transport_encryption": "required"})
    with zmq.Context() as context, context.socket(zmq.SUB) as plain:
        plain.linger = 0
        plain.subscribe(b"")
        plain.connect(f"tcp://127.0.0.1:{kernel.manager.iopub_port}")
        assert_in_a_machine(kernel.run(WHERE).stdout)
        assert not plain.poll(500)


def test_argv_alone_as_vs_code_runs_it(template, tmp_path):
    """No provisioner, `--f=FILE`, flags meant for ipykernel, and SIGINT to interrupt."""
    file, _ = write_connection_file(str(tmp_path / "kernel.json"), ip="127.0.0.1", key=b"secret")
    argv = [word for word in get_kernel_spec("zeish").argv if word != "-f"]
    argv[argv.index("{connection_file}")] = f"--f={file}"
    client, printed = BlockingKernelClient(connection_file=file), []
    client.load_connection_file()
    with subprocess.Popen([*argv, "--ip=127.0.0.1", '--Session.key=b"secret"'], cwd=tmp_path) as relay:
        try:
            client.start_channels()
            client.kernel_info(reply=True, timeout=patience(120))
            client.execute_interactive(WHERE, output_hook=collect(printed), timeout=patience(120))
            assert_in_a_machine("".join(printed))
            client.execute("import time; print('asleep', flush=True); [time.sleep(1) for _ in range(3600)]")
            while client.get_iopub_msg(timeout=patience(60))["msg_type"] != "stream":
                pass
            relay.send_signal(signal.SIGINT)
            assert client.get_shell_msg(timeout=patience(60))["content"]["ename"] == "KeyboardInterrupt"
            client.shutdown()
            assert relay.wait(patience(60)) == 0
        finally:
            client.stop_channels()
            relay.kill()


def run_tool(folder, arguments, cells, env=()):
    """Run a notebook through a command, and return the outputs of its last cell."""
    notebook = nbformat.v4.new_notebook(cells=cells, metadata={"language_info": {"name": "python"}})
    nbformat.write(notebook, folder / "in.ipynb")
    command = [sys.executable, "-m", *arguments.split()]
    subprocess.run(command, cwd=folder, env={**os.environ, **dict(env)}, check=True, timeout=patience(180))
    return nbformat.read(folder / "out.ipynb", 4).cells[-1].outputs


def test_papermill_passes_parameters_across_a_restore(template, tmp_path):
    cell = nbformat.v4.new_code_cell
    cells = [
        cell("n = 1", metadata={"tags": ["parameters"]}),
        cell("%snapshot s"),
        cell("n = 0"),
        cell("%restore s"),
    ]
    (output,) = run_tool(
        tmp_path, "papermill in.ipynb out.ipynb -k zeish -p n 7", [*cells, cell("print(n * 6)")]
    )
    assert output.text == "42\n"


def test_nbconvert_sends_a_stock_kernelspec_into_a_machine(template, tmp_path):
    spec = tmp_path / "kernels" / "stock" / "kernel.json"
    spec.parent.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec.write_text(json.dumps({"argv": argv, "display_name": "Stock", "language": "python"}))
    env = {"JUPYTER_DEFAULT_PROVISIONER_NAME": "zeish", "JUPYTER_PATH": str(tmp_path)}
    env |= {"ZEISH_MEMORY": "2G", "ZEISH_VCPUS": "1"}
    arguments = (
        "nbconvert --execute --to notebook --ExecutePreprocessor.kernel_name=stock --output out in.ipynb"
    )
    outputs = run_tool(tmp_path, arguments, [nbformat.v4.new_code_cell(WHERE)], env)
    assert_in_a_machine("".join(output.text for output in outputs if output.name == "stdout"))
