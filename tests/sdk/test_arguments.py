import inspect
import operator
import subprocess
import sys

import pytest

from zeish_kernel import ALL_TRAFFIC, AsyncSandbox, InvalidArgumentException, Sandbox
from zeish_kernel.sdk import misuse
from zeish_kernel.sdk.network import setting


@pytest.mark.parametrize(
    ("network", "internet", "expected"),
    [
        (None, None, None),
        (None, False, "none"),
        ({}, True, "internet"),
        ({"deny_out": [ALL_TRAFFIC]}, None, "none"),
        ({"deny_out": lambda ctx: [ctx.all_traffic], "allow_out": ["example.org"]}, None, ["example.org"]),
        ({"allow_out": [ALL_TRAFFIC]}, None, ["internet"]),
        (["db.example:5432"], False, ["db.example:5432"]),
    ],
)
def test_e2b_policies_become_the_network_setting(network, internet, expected):
    assert setting(network, internet) == expected


@pytest.mark.parametrize(
    "network", [{"deny_out": ["192.0.2.0/24"]}, {"allow_public_traffic": True}, {"allow_out": "example.org"}]
)
def test_a_policy_that_cannot_be_enforced_raises(network):
    with pytest.raises(InvalidArgumentException):
        setting(network, None)


@pytest.mark.parametrize("kind", [Sandbox, AsyncSandbox])
async def test_a_call_on_the_class_that_needs_a_sandbox_says_so(kind):
    public = {name for name in dir(kind) if not name.startswith("_")}
    on_the_class = {"create", "from_notebook", "connect", "list", "delete_snapshot"}
    methods = public - on_the_class - {"commands", "files", "pty", "desktop"}
    assert {"run_code", "kill", "fork", "get_host"} <= methods
    for name in [*methods, "commands.run", "files.read", "pty.create", "desktop.click"]:
        with_id = [] if name in misuse.BY_ID else [("1",), ("1", "2")]
        for arguments in [*[()] * (name != "list_snapshots"), (None,), *with_id]:
            with pytest.raises(InvalidArgumentException, match=f"`{kind.__name__}.{name}` needs a sandbox"):
                if inspect.isawaitable(result := operator.attrgetter(name)(kind)(*arguments)):
                    await result
    for arguments, options in [((), {}), (("default",), {}), ((), {"timeout": 5})]:
        with pytest.raises(TypeError, match=rf"with {kind.__name__}\.create"):
            kind(*arguments, **options)


def test_the_relay_does_not_import_the_sdk():
    code = "import sys, zeish_provisioner.local; print({'pydantic', 'httpx', 'tornado'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
