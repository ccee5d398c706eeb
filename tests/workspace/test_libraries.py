"""Real libraries leave the same files as on a local kernel: written, overwritten and undone, also through a server."""

import ast
import os
import subprocess
import sys

import pytest
from jupyter_client.manager import start_new_kernel
from server.running import Server
from workspace.plain_guest import files_under

from zeish_kernel.base.deadlines import patience

pytestmark = pytest.mark.full

PACKAGES = {
    # DuckDB 2 dies of SIGILL on an emulated CPU without AVX2.
    "most": ["zarr>=3", "duckdb<2", "deltalake", "h5py", "safetensors", "pyarrow"],
    "zarr 2": ["zarr<3", "numcodecs<0.16"],
}
ZARR = (
    "import zarr; z = zarr.open_array('s.zarr', mode='w', shape=(n,), chunks=(2,), dtype='i4'); z[:] = n",
    "__import__('zarr').open_array('s.zarr', mode='r')[:].tolist()",
)
FORMATS = {
    "most": {
        "ds": (
            "import pyarrow as pa, pyarrow.parquet as pq\n"
            "pq.write_to_dataset(pa.table({'g': [1, 2] * n, 'x': [n] * 2 * n}), 'ds', partition_cols=['g'], "
            "existing_data_behavior='delete_matching')",
            "sorted(__import__('pyarrow.dataset').dataset.dataset('ds').to_table()['x'].to_pylist())",
        ),
        "s.zarr": ZARR,
        "a.duckdb": (
            "import duckdb; duck = duckdb.connect('a.duckdb')\n"
            "duck.sql(f'create or replace table t as from range({n})')"
            "\n#\nduck.close()",
            "__import__('duckdb').connect('a.duckdb', read_only=True).execute('from t').fetchall()",
        ),
        "a.db": (
            "import sqlite3; db = sqlite3.connect('a.db'); db.execute('pragma journal_mode = wal')\n"
            "db.executescript(f'create table if not exists t (n); insert into t values ({n})')"
            "\n#\ndb.close()",
            "__import__('sqlite3').connect('a.db').execute('select * from t').fetchall()",
        ),
        "delta": (
            "import deltalake, pyarrow as pa\n"
            "deltalake.write_deltalake('delta', pa.table({'x': [n] * n}), mode='overwrite')"
            "\ndeltalake.DeltaTable('delta').vacuum(0, False, False)",
            "[(t.version(), [__import__('pyarrow.parquet').parquet.read_table(f).to_pydict() for f in t.file_uris()])"
            " for t in [__import__('deltalake').DeltaTable('delta')]]",
        ),
        "a.h5": (
            "import h5py; h5 = h5py.File('a.h5', 'a'); h5[f'd{n}'] = [n] * 50_000\n#\nh5.close()",
            "{name: int(data[-1]) for name, data in __import__('h5py').File('a.h5').items()}",
        ),
        "model": (
            # What `save_pretrained` does: it removes the old shards, and writes new ones with their index.
            "import glob, json, os, numpy as np, safetensors.numpy as st; os.makedirs('model', exist_ok=True)\n"
            "for old in glob.glob('model/model-*'): os.remove(old)\n"
            "shards = {f'w{i}': f'model-{i + 1:05}-of-{n:05}.safetensors' for i in range(n)}\n"
            "for name, file in shards.items(): st.save_file({name: np.full(3, n)}, f'model/{file}')\n"
            "for name in 'config generation_config tokenizer_config tokenizer model.safetensors.index'.split():\n"
            "    with open(f'model/{name}.json', 'w') as file: json.dump(shards, file)",
            "{p.name: len(p.read_bytes()) for p in __import__('pathlib').Path('model').iterdir()}",
        ),
    },
    "zarr 2": {"s.zarr": ZARR},
}


class LocalKernel:
    """A stock ipykernel on the host, which runs only this file's own code."""

    def __init__(self, folder, packages):
        folder.mkdir()
        self.manager, self.client = start_new_kernel(
            cwd=folder, env={**os.environ, "PYTHONPATH": str(packages)}
        )

    def run(self, code):
        assert self.client.execute(code, reply=True, timeout=patience(120))["content"]["status"] == "ok"


@pytest.fixture(scope="module", params=PACKAGES)
def suite(request, template, tmp_path_factory):
    """The formats, and a folder with their packages for the host's Python."""
    folder = tmp_path_factory.mktemp("packages")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-qt", folder, *PACKAGES[request.param]], check=True
    )
    return FORMATS[request.param], PACKAGES[request.param], folder


@pytest.fixture(scope="module")
def server(template):
    with Server() as server:
        yield server


def reading(formats):
    return "{" + ", ".join(f"{name!r}: {read}" for name, (_, read) in formats.items()) + "}"


def read_on_host(formats, folder, packages):
    program = [sys.executable, "-c", f"import os; print({reading(formats)}, flush=True); os._exit(0)"]
    return ast.literal_eval(
        subprocess.check_output(program, cwd=folder, env={"PYTHONPATH": str(packages)}, text=True)
    )


def write(kernel, formats, n):
    """A `#` parts two cells, between which a file is still open."""
    for code, _ in formats.values():
        for cell in f"n = {n}\n{code}".split("\n#\n"):
            kernel.run(cell)


@pytest.mark.parametrize("place", ["here", "server"])
def test_each_format_is_as_a_local_kernel_leaves_it(suite, launch, root, tmp_path, place, request):
    formats, wanted, packages = suite
    local, expected = LocalKernel(tmp_path / "local", packages), {}
    try:
        for n in (5, 3):
            write(local, formats, n)
            expected[n] = read_on_host(formats, tmp_path / "local", packages)
    finally:
        local.manager.shutdown_kernel(now=True)
    assert expected[5] != expected[3]

    env = request.getfixturevalue("server").env if place == "server" else {}
    kernel = launch(cwd=root, env=env)
    kernel.run(install := f"%pip install -q --no-compile {' '.join(map(repr, wanted))}", timeout=900)
    kernel.run("%snapshot empty")
    write(kernel, formats, 5)
    kernel.run("%snapshot first")
    assert read_on_host(formats, root, packages) == expected[5]
    write(kernel, formats, 3)
    assert read_on_host(formats, root, packages) == expected[3]
    assert kernel.run("%changes").shown == "No change is held."
    assert len(files_under(root)) == len(files_under(tmp_path / "local"))

    kernel.run("%restore first")
    assert read_on_host(formats, root, packages) == expected[5]
    kernel.run("%restore empty")
    assert not files_under(root) and not any((root / name).exists() for name in formats)

    # Another kernel writes them as the user's own, and this one is the next to read and overwrite them.
    users = LocalKernel(tmp_path / "users", packages)
    try:
        write(users, formats, 5)
    finally:
        users.manager.shutdown_kernel(now=True)
    subprocess.run(["cp", "-r", f"{tmp_path}/users/.", root], check=True)
    write(kernel, formats, 3)
    assert read_on_host(formats, root, packages) == expected[5]

    following = launch(cwd=root, env=env)
    following.run(install, timeout=900)
    assert following.value(reading(formats)) == expected[3]
