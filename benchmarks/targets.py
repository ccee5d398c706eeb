"""What the figures are held to."""

from neighbours import COMPUTING, FLOODS
from report import Target


def targets(vmm: str) -> list[Target]:
    return [*_starting(), *_saving(vmm), *_space(vmm), *_continuing(), *_others(), *_neighbours()]


def _starting() -> list[Target]:
    local, beside = "local start, beside spares", "local start, beside the host's share"
    return [
        Target(
            "A kernel to its first reply with a spare, against a local ipykernel",
            "start with a spare",
            local,
            0.5,
        ),
        Target("The same with no spare", "start", "local start", 1.5),
        Target(
            "`Sandbox.create` with a spare, against a local ipykernel",
            "Sandbox.create with a spare",
            local,
            0.3,
        ),
        Target("`Sandbox.create` with none, against the floor", "Sandbox.create", "floor start", 1.3),
        Target(
            "The host's share of a start with a spare, against a local start",
            "the host's share of a start with a spare",
            local,
            0.1,
        ),
        *(
            Target(
                f"The host's share of a {step}, against a local start",
                f"the host's share of a {step}",
                beside,
                0.1,
            )
            for step in ("start", "restore", "clone")
        ),
        Target(
            "`import sklearn.ensemble`, against local",
            "import sklearn.ensemble",
            "local import sklearn.ensemble",
            1,
        ),
        Target("The first plot, against local", "first plot", "local first plot", 5),
        Target(
            "`import pandas`: speed-up over a cold-booted guest",
            "import pandas after a cold boot",
            "import pandas",
            at_least=3,
        ),
        Target("Restart Kernel to `import pandas`, against a local ipykernel", "restart", "local restart", 2),
        Target("The same with no provisioner", "restart with no provisioner", "local restart", 2),
    ]


def _saving(vmm: str) -> list[Target]:
    dill, following = "dill dump, 512 MiB", "next snapshot, 512 MiB"
    beside_dill = [
        Target("First snapshot of 512 MiB: speed-up over dill", dill, "first snapshot, 512 MiB", at_least=3),
        Target("Next snapshot: speed-up over dill", dill, following, at_least=12),
    ]
    return [
        *(
            beside_dill
            if vmm == "qemu"
            else [Target("Next snapshot at 512 MiB, against none", following, "next snapshot, 0 MiB", 1.5)]
        ),
        Target(
            "Next snapshot, against a trivial cell",
            following,
            "a trivial cell beside the next snapshot, 512 MiB",
            1.2,
        ),
        Target("Run All of an analysis, against snapshots off", "Run All, auto", "Run All, off", 1.2),
        Target(
            "`%restore` straight after the first, against a later one",
            "restore straight after the snapshot, 512 MiB",
            "a later restore of it, 512 MiB",
            1.5,
        ),
        Target(
            "`%restore` to the next reply, against the floor",
            "restore, 512 MiB",
            "floor restore, 512 MiB",
            1.3,
        ),
        Target("`%restore` with 1.25 GiB held, against none", "restore, 1280 MiB", "restore, 0 MiB", 1.2),
        Target("`%%fork` of 8, against the floor", "fork of 8", "floor fork of 8", 1.3),
        Target(
            "A snapshot with 2 GiB on disk, against none",
            "further snapshot, 2 GiB on disk",
            "further snapshot, empty disk",
            2,
        ),
        Target("A clone with 2 GiB on disk, against none", "clone, 2 GiB on disk", "clone, empty disk", 2),
        Target(
            "Restoring the 100th snapshot, against the 1st", "restoring the 100th", "restoring the 1st", 1.5
        ),
    ]


def _space(vmm: str) -> list[Target]:
    bounds = {
        "the store's growth, 512 MiB held": 700,
        "the store's growth, 800 MiB freed": 80,
        "the store's growth, 400 MiB deleted": 80,
        "a machine's growth, 30 s after 800 MiB was freed": 150,
        "next snapshot's size, 512 MiB": 16,
        "further snapshot's size, 2 GiB on disk": 32,
        "kept clone's size, 2 GiB on disk": 32,
        "an idle clone's private memory, 512 MiB held": 60 if vmm == "qemu" else 25,
        "a clone, after a cell and an idle minute: in all": 25,
        "a new sandbox, after a cell and an idle minute: in all": 25,
        "relay memory": 60,
    }
    return [
        *(Target(figure[0].upper() + figure[1:], figure, at_most=most) for figure, most in bounds.items()),
        Target(
            "The relay after 240 restores, against 40",
            "relay memory after 240 restores",
            "relay memory after 40 restores",
            1.1,
        ),
        Target(
            "100 snapshots' space, against the first's",
            "space of 100 snapshots",
            "space of the 1st snapshot",
            2.5,
        ),
        Target(
            "Live clones holding 1 GiB that answer", "clones that answer, of 64 holding 1024 MiB", at_least=64
        ),
    ]


def _continuing() -> list[Target]:
    return [
        Target(
            "Shut Down, against one that saves nothing", "shutdown, resume ask", "shutdown, resume never", 1.5
        ),
        Target(
            "A sleeping kernel's first reply, against `%restore`",
            "a sleeper's reply",
            "a restore's reply",
            1.2,
        ),
        Target("A sleeping kernel's memory", "a sleeper's memory", at_most=60),
        Target("A second run with `--cache`, against the first", "second run", "first run", 0.1),
        Target(
            "A day-old snapshot, against its memory", "a cold snapshot's size", "a fresh snapshot's size", 0.4
        ),
        Target("A template's space, against its pages", "a template's space", "a template's pages", 1.01),
    ]


def _others() -> list[Target]:
    return [
        Target("A trivial cell, against the floor", "cell", "floor cell", 1.2),
        Target("A notebook's clone, against `%%fork 1`", "a notebook's clone", "a fork of one", 1),
        Target("An idle kernel's CPU", "idle CPU", at_most=1),
        Target(
            "A file into the guest, against the bare link",
            "a file's rate into the guest",
            "the bare link's rate",
            at_least=0.7,
        ),
        Target(
            "Reading a data folder's file, against the bare link",
            "a data folder's rate",
            "the bare link's rate, beside it",
            at_least=0.7,
        ),
        Target(
            "The host's CPU for 20,000 small files coming out, against `shutil.copytree`",
            "the host's CPU for 20,000 files coming out",
            "copytree's CPU for them",
            3,
        ),
        Target(
            "Writing one file among 20,000, against 2,000",
            "writing one file among 20,000",
            "writing one file among 2,000",
            1.5,
        ),
        Target(
            "A cell that writes steadily, against no workspace",
            "a steady writer",
            "a steady writer with no workspace",
            1.1,
        ),
        Target(
            "`run_code` through E2B's client, against our remote SDK",
            "run_code, E2B's client",
            "run_code, our remote SDK",
            1.2,
        ),
        Target("Sandboxes used at once that answer", "sandboxes that answer, of 32 at once", at_least=32),
        Target("The server's own memory with those", "the server's memory with 32", at_most=300),
    ]


def _neighbours() -> list[Target]:
    return [
        *(
            Target(
                f"{probe} beside {flood}, against computing",
                f"{probe} beside {flood}",
                f"{probe} beside {COMPUTING}",
                2,
            )
            for flood in FLOODS
            for probe in ("a trivial cell", "/health")
        ),
        Target(
            "The server's peak memory beside those", "the server's peak memory beside floods", at_most=300
        ),
    ]
