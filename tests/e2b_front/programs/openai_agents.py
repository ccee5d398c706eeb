"""An agent of the OpenAI Agents SDK, with a scripted model, in a sandbox of the server that E2B_API_URL names."""

import asyncio
import http.client

from agents import RunConfig, Runner, set_tracing_disabled
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from agents.testing import ScriptedModel, assistant_message, function_call

SERVE = "python3 -m http.server 8000 > /dev/null 2>&1 & until curl -s localhost:8000 > /dev/null; do sleep 1; done"


async def main():
    set_tracing_disabled(True)
    client = E2BSandboxClient()
    options = E2BSandboxClientOptions(
        sandbox_type="e2b", exposed_ports=(8000,), timeout=900, pause_on_exit=True
    )
    session = await client.create(
        manifest=Manifest(entries={"in.txt": File(content=b"given")}), options=options
    )
    command = {"cmd": "tr a-z A-Z < in.txt | tee out.txt", "yield_time_ms": 30_000}
    model = ScriptedModel(
        [[function_call("exec_command", command, call_id="1")], [assistant_message("done")]]
    )
    async with session:
        agent = SandboxAgent(name="agent", model=model, capabilities=[Shell()])
        run = await Runner.run(
            agent, "Shout.", run_config=RunConfig(sandbox=SandboxRunConfig(session=session))
        )
        print(run.final_output, any("GIVEN" in str(getattr(item, "output", "")) for item in run.new_items))
    async with await client.resume(session.state) as session:
        await session.exec(SERVE)
        place = await session.resolve_exposed_port(8000)
        connection = http.client.HTTPConnection("127.0.0.1", place.port)
        connection.request("GET", "/out.txt", headers={"Host": f"{place.host}:{place.port}"})
        print(connection.getresponse().read().decode())


asyncio.run(main())
