"""`zeish check`: verify every stored byte, and with `--repair` mend what can be mended."""

import argparse
from collections.abc import Iterator
from dataclasses import asdict

from zeish_kernel.base.home import Home
from zeish_kernel.cli import terminal
from zeish_kernel.cli.output import print_json, say
from zeish_kernel.store.check import Report, check
from zeish_kernel.store.repair import repair
from zeish_kernel.store.store import Store


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repair", action="store_true", help="rebuild what can be; no snapshot is removed")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    with Store(Home(), lazy=True) as store, terminal.progress() as progress:
        done, report = repair(store, progress) if args.repair else ([], check(store, progress))
    if args.json:
        print_json({"ok": report.clean, "repaired": done, **asdict(report)})
    else:
        say(*done, *_findings(store, report), *_advice(report, repaired=args.repair))
    return 0 if report.clean else 1


def _findings(store: Store, report: Report) -> Iterator[str]:
    if report.database:
        yield f"{report.database}."
    for copy in report.copies:
        yield f"Damaged: {store.mirror.folder / copy}"
    for path in (store.files / name for name in report.files):
        yield f"{'Damaged' if path.exists() else 'Missing'}: {path}"
    for layer in report.memory_files:
        yield f"Damaged: the cached memory file {layer[:8]}"
    for image in report.images:
        yield f"Damaged: image {image[:12]}"
    for file in report.linux:
        yield f"Damaged: {file}"
    for snapshot in report.snapshots:
        label = " ".join([snapshot.id[:8], *snapshot.names])
        yield f"Snapshot {label} of {snapshot.notebook} can't be restored, for its {' and '.join(snapshot.parts)}."


def _advice(report: Report, *, repaired: bool) -> Iterator[str]:
    if report.clean:
        yield f"Checked the database and {report.checked} files. Nothing is damaged."
    elif not repaired:
        yield "Run `zeish check --repair`. It removes no snapshot, and kernels may keep running."
    elif report.snapshots:
        yield "`zeish snapshots files ID FOLDER` gives a snapshot's files, and `zeish snapshots rm ID` removes it."
    elif report.files:
        yield "Only running or restarting kernels use those files. They go when those kernels are shut down."
