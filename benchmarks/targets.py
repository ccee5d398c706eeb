"""What the figures are held to."""

from report import Target


def targets(vmm: str) -> list[Target]:
    clone = "an idle clone's private memory, 512 MiB held"
    common = [
        Target("Restart Kernel to `import pandas`, against a local ipykernel", "restart", "local restart", 2),
        Target("The same with no provisioner", "restart with no provisioner", "local restart", 2),
        Target("`Sandbox.create` to first reply, against the floor", "Sandbox.create", "floor start", 1.3),
        Target(
            "`%restore` to the next reply, against the floor",
            "restore, 512 MiB",
            "floor restore, 512 MiB",
            1.3,
        ),
        Target("`%restore` with 1.25 GiB held, against none", "restore, 1280 MiB", "restore, 0 MiB", 1.2),
        Target("A trivial cell, against the floor", "cell", "floor cell", 1.2),
        Target("Next snapshot's size, 512 MiB held", "next snapshot's size, 512 MiB", at_most=16),
        Target("`%%fork` of 8, against the floor", "fork of 8", "floor fork of 8", 1.3),
        Target("An idle clone's private memory", clone, at_most=60 if vmm == "qemu" else 25),
        Target(
            "Live clones holding 1 GiB that answer", "clones that answer, of 64 holding 1024 MiB", at_least=64
        ),
        Target("An idle kernel's CPU", "idle CPU", at_most=1),
        Target("The relay's memory", "relay memory", at_most=60),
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
            "`import pandas`: speed-up over a cold-booted guest",
            "import pandas after a cold boot",
            "import pandas",
            at_least=3,
        ),
        Target(
            "A snapshot with 2 GiB on disk, against none",
            "further snapshot, 2 GiB on disk",
            "further snapshot, empty disk",
            2,
        ),
        Target("A clone with 2 GiB on disk, against none", "clone, 2 GiB on disk", "clone, empty disk", 2),
        Target("That snapshot's size", "further snapshot's size, 2 GiB on disk", at_most=32),
        Target("That clone's size, kept", "kept clone's size, 2 GiB on disk", at_most=32),
        Target(
            "100 snapshots' space, against the first's",
            "space of 100 snapshots",
            "space of the 1st snapshot",
            2.5,
        ),
        Target("Restoring the 100th, against the 1st", "restoring the 100th", "restoring the 1st", 1.5),
        Target(
            "`run_code` through E2B's client, against our remote SDK",
            "run_code, E2B's client",
            "run_code, our remote SDK",
            1.2,
        ),
        Target("Sandboxes used at once that answer", "sandboxes that answer, of 32 at once", at_least=32),
        Target("The server's own memory with those", "the server's memory with 32", at_most=300),
    ]
    if vmm != "qemu":
        return [
            Target(
                "Next snapshot at 512 MiB, against none",
                "next snapshot, 512 MiB",
                "next snapshot, 0 MiB",
                1.5,
            ),
            *common,
        ]
    return [
        Target("Kernel start to first reply, against a local ipykernel", "start", "local start", 1.5),
        Target(
            "First snapshot of 512 MiB: speed-up over dill",
            "dill dump, 512 MiB",
            "first snapshot, 512 MiB",
            at_least=5,
        ),
        Target(
            "Next snapshot: speed-up over dill", "dill dump, 512 MiB", "next snapshot, 512 MiB", at_least=10
        ),
        *common,
    ]
