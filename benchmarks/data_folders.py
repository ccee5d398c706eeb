"""Reading `data_folders`: a file from end to end beside the bare link, and one column of a large Parquet file."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import floor
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from kernels import settle
from report import MIB
from steps import Bench

PARQUET_MIB, COLUMNS, ROWS_IN_GROUP = 5120, 64, 1 << 18
READ = "with open({path!r}, 'rb') as file:\n    while file.read(1 << 20):\n        pass"


def measure(bench: Bench, mebibytes: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _sequential(bench, Path(folder), mebibytes)
        _column(bench, Path(folder))


def _sequential(bench: Bench, folder: Path, mebibytes: int) -> None:
    with (path := folder / "noise").open("wb") as file:
        file.writelines([os.urandom(MIB)] * mebibytes)
    for _ in range(min(3, bench.repeats)):
        bare = bench.wait(floor.started(bench.store, bench.vmm, bench.template))
        settle()
        bench.report.add(
            "the bare link's rate, beside it", mebibytes / bench.wait(bare.pour(mebibytes)), "MiB/s"
        )
        bench.wait(bare.stop())
        with bench.kernel(data_folders=[str(folder)]) as kernel:
            settle()
            bench.report.add(
                "a data folder's rate", mebibytes / kernel.run(READ.format(path=str(path))), "MiB/s"
            )
    path.unlink()


def _column(bench: Bench, folder: Path) -> None:
    random, path = np.random.default_rng(0), folder / "wide.parquet"
    group = pa.table({f"c{number}": random.random(ROWS_IN_GROUP) for number in range(COLUMNS)})
    with pq.ParquetWriter(path, group.schema, compression="none", use_dictionary=False) as writer:
        for _ in range(PARQUET_MIB * MIB // group.nbytes):
            writer.write_table(group)
    with bench.kernel(data_folders=[str(folder)]) as kernel:
        kernel.run("import pandas, pyarrow.dataset, pyarrow.parquet")
        settle()
        relay = psutil.Process(kernel.pid)
        before = relay.io_counters().read_chars
        seconds = kernel.run(f"column = pandas.read_parquet({str(path)!r}, columns=['c7'])")
        bench.report.add(f"one column of {COLUMNS} in a 5 GiB Parquet file", seconds)
        bench.report.add("what the host read for it", (relay.io_counters().read_chars - before) / MIB, "MiB")
