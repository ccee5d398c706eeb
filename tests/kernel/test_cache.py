"""The cache, as JupyterLab asks for it."""

from provisioner.client_messages import panel
from server.running import until


def test_what_a_cell_with_no_snapshot_read_still_counts(launch):
    kernel = launch(autosnapshot="idle")
    (kernel.cwd / "raw.csv").write_text("1")
    cells = ["raw = open('raw.csv').read()", "open('clean.csv', 'w').write(raw)", "x = int(raw)"]
    for request in [kernel.send(code) for code in cells]:
        kernel.wait(request)
    until(lambda: panel(kernel, "watch")["steps"][-1]["saved"])
    assert [bool(row["saved"]) for row in panel(kernel, "watch")["steps"][1:]] == [False, False, True]

    def skip():
        return panel(kernel, "skip", cells=[{"code": code, "id": "", "tags": []} for code in [*cells, "x"]])[
            "done"
        ]

    assert skip().startswith("Skipped cells 1 to 3. Cell 4 runs")
    assert kernel.value("x") == 1
    (kernel.cwd / "raw.csv").write_text("2")
    assert skip().startswith("Cell 1 runs") and "raw.csv has changed" in skip()
