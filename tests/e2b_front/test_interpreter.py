"""The image `interpreter`, to which E2B's default templates lead, from each kind of client."""

import json
import os
import subprocess
import sys
from pathlib import Path

import e2b
import pytest
from provisioner.client_messages import panel
from server.running import ZEISH, Server

from zeish_kernel import Sandbox, TimeoutException

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = [
    pytest.mark.full,
    pytest.mark.timeout(2400),
    pytest.mark.filterwarnings("ignore:This sandbox runs under"),
]
ODD = "é'\"\n!$x\t`"


@pytest.fixture(scope="module")
def server(template):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZEISH_PRELOAD", "false")  # it would treble the time of the template
        with Server() as server:
            yield server


@pytest.fixture(scope="module", autouse=True)
def box(server):
    """It also builds the image and its template, for which E2B's clients would not wait."""
    with Sandbox.create("interpreter", timeout=0, envs={"SHARED": "usual"}, **server.access) as box:
        yield box


def run_example(server, *argv, **env):
    done = subprocess.run(argv, env={**os.environ, **server.e2b_env, **env}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_the_openai_agents_sdk(server):
    """It pins an older client of E2B's than the other tests use, so it has an environment of its own."""
    folder = EXAMPLES.parent / ".cache/openai-agents"
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", "openai-agents[e2b]"], check=True)
    env = {"E2B_API_KEY": (key := server.keys("add", "agents"))}
    lines = run_example(
        server, folder / "bin/python", Path(__file__).parent / "programs/openai_agents.py", **env
    )
    assert lines == ["done True", "GIVEN"]
    (left,) = Sandbox.list(api_url=server.url, api_key=key)
    assert left.state == "paused" and Sandbox.kill(left.sandbox_id, api_url=server.url, api_key=key)


def test_the_javascript_example(server):
    lines = run_example(server, "node", EXAMPLES / "javascript/main.js")
    assert lines == ["user", "3 sales.csv", '{"city":["Oslo","Lima"],"units":[3,5]}', "8", "Oslo"]


def test_smolagents_runs_its_steps_here(server):
    assert run_example(server, sys.executable, EXAMPLES / "smolagents_agent.py")[-1] == "285, from zeish"


def test_e2b_acts_as_user_with_sudo_and_our_sdk_as_root(box, e2b_env):
    theirs = e2b.Sandbox.connect(box.sandbox_id)
    theirs.files.write("a.c", "int main() { return 0; }")
    assert (
        theirs.commands.run("gcc a.c && ./a.out && sudo whoami && pwd", timeout=0).stdout
        == "root\n/home/user\n"
    )
    assert theirs.files.get_info("a.c").owner == "user" and box.commands.run("whoami").stdout == "root\n"


def test_languages_keep_their_state_and_a_cells_variables_end_with_it(box):
    cells = {
        "javascript": (
            "let n = 7",
            "Deno.writeTextFileSync('/tmp/v', n + process.env.SHARED)",
            "while (true);",
        ),
        "bash": ("n=7", 'printf %s "$n$SHARED" > /tmp/v', "sleep 1000"),
    }

    def shown(where, language, **options):
        assert not where.run_code(cells[language][1], language, **options).error
        return where.files.read("/tmp/v")

    for language, (define, _, endless) in cells.items():
        box.run_code(define, language)
        assert shown(box, language, envs={"SHARED": ODD, "NEW": ""}) == f"7{ODD}"
        with pytest.raises(TimeoutException):
            box.run_code(endless, language, timeout=4, envs={"SHARED": "interrupted"})
    with box.fork()[0] as clone:
        assert [shown(clone, language) for language in cells] == ["7usual"] * 2


def test_a_figure_gives_its_chart(box):
    run = box.run_code(
        "import matplotlib.pyplot as plt; plt.bar(['a', 'b'], [2, 3]); plt.title('T'); plt.show()"
    )
    chart = run.results[0].chart
    assert (chart.type, chart.title, chart.elements[0].value) == ("bar", "T", 2) and run.results[0].png


def test_an_r_notebook_has_the_history_panel(launch, tmp_path):
    subprocess.run([*ZEISH, "install", "--language", "R", "--no-build", "--prefix", tmp_path], check=True)
    spec = json.loads((tmp_path / "share/jupyter/kernels/zeish-r/kernel.json").read_text())
    assert (spec["language"], spec["display_name"]) == ("r", "R (zeish microVM)")

    kernel = launch(**spec["metadata"]["kernel_provisioner"]["config"], autosnapshot="every")
    kernel.run("x <- 1; writeLines('one', 'made.txt')", 600)
    kernel.run("x <- 2")
    assert (kernel.cwd / "made.txt").read_text() == "one\n"
    assert len(panel(kernel, "watch")["steps"]) == 3
    assert panel(kernel, "undo")["done"].endswith("Undid [2] x <- 2")
    assert kernel.run("cat(x)").stdout == "1"


@pytest.mark.parametrize(
    ("language", "draw"),
    [
        ("js", "console.log(`${Math.random()} ${process.env.SHARED}`)"),
        ("r", "cat(runif(1), Sys.getenv('SHARED'))"),
        ("bash", "echo $RANDOM$RANDOM $SHARED"),
    ],
)
def test_a_copy_has_its_own_variables_and_numbers_in_every_language(server, box, language, draw):
    def drawn(box):
        return "".join(box.run_code(draw, language=language).logs.stdout).split()

    drawn(box)
    saved = box.create_snapshot().snapshot_id
    with Sandbox.create(saved, envs={"SHARED": "other"}, **server.access) as copy:
        (ours, _), (theirs, shared) = drawn(box), drawn(copy)
    assert ours != theirs and shared == "other"
    box.restore(saved)
    assert drawn(box) == [ours, "usual"]
    Sandbox.delete_snapshot(saved, **server.access)


def test_rs_own_seed_holds_in_a_fork(box):
    box.run_code("set.seed(1)", language="r")
    with box.fork()[0] as clone:
        drawn = [each.run_code("cat(runif(1))", language="r").logs.stdout for each in (box, clone)]
    assert drawn == [["0.2655087"]] * 2
