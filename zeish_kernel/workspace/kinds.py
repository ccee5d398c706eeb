"""What a file's name says: whether the host's tools would run or obey it, and what it belongs with."""

from __future__ import annotations

import re
from functools import lru_cache

from zeish_guest.workspace.tree import name_of

_PACKED = re.compile(r"(?<=.)(\.(gz|bz2|xz|zst|lz4|\d+)|#\d+)+$")
_DATA_SUFFIXES = """
    csv tsv psv txt dat data log out json jsonl ndjson geojson parquet pq feather arrow ipc avro orc lance
    npy npz h5 hdf hdf5 h5ad loom nc nc4 grib grib2 mat mtx fits sav dta sas7bdat arff svm libsvm mdb idx
    safetensors onnx gguf ubj cbm tflite tfrecord tfrecords msgpack vec faiss tiktoken
    sqlite sqlite3 db duckdb ddb wal xlsx ods docx odt pptx zip tar tgz 7z tmp temp part partial bak old crc
    shp shx dbf prj cpg gpkg fgb kml gpx las laz ply stl glb nii dcm edf fasta fa fastq fq bam bai vcf bed pdb sdf
    png jpg jpeg gif webp avif bmp tif tiff svg pdf wav flac mp3 ogg opus m4a mp4 webm mov avi mkv srt vtt"""
_DATA = frozenset(_DATA_SUFFIXES.split())
_DATA_NAME = re.compile(
    r"c|\d+|part-[\w-]+|_(success|metadata|common_metadata|last_checkpoint)|\.(zarray|zattrs|zgroup|zmetadata)"
    r"|events\.out\.tfevents\..*\.\d+(\.v2)?|chat_template\.jinja|(tokenizer|spiece|sentencepiece\.bpe)\.model"
)
_OTHERS = {
    "pickle": "pkl pickle joblib dill pt pth ckpt bin model keras rds rda rdata",
    "page": "html htm xhtml",
    "code": "py pyi pyc pyd pyx ipynb sh bash zsh ps1 bat r rmd qmd jl js mjs cjs ts c h cc cpp go rs java sql so "
    "dll dylib exe jar whl egg xls xlsm",
    "obeyed": "toml yaml yml ini cfg conf xml lock md env",
}
_DANGER = {suffix: why for why, suffixes in _OTHERS.items() for suffix in suffixes.split()}
# Text and JSON that an installer, a build tool or an editor obeys. pytest runs the doctests in any test*.txt.
_OBEYED = re.compile(
    r"(.*(requirements|constraints|cmake|compile_flags|entry_points).*|(.*/)?(apt|runtime|conanfile|packages|test[^/]*))\.txt"
    r"|(.*(settings|mcp|devcontainer|compile_commands|cmake|jupyter|ipython|[tj]sconfig|pyrightconfig)[^/]*"
    r"|(.*/)?(package|composer|deno|bower|kernel|tasks|launch|project|turbo|nx|vercel|renovate|biome|angular"
    r"|vcpkg|app|cdk|global|npm-shrinkwrap|devbox|opencode|cookiecutter|wrangler|firebase|nodemon|lerna|manifest"
    r"|[^/]*[.-](conf|config|lock|tf|tfvars)))\.json"
    r"|.*(\.(dist|egg)-info|\.toml|\.cfg|conda-meta)(/.*)?"
)
_OF_A_BUNDLE = re.compile(
    r"\.z(array|group|metadata)|zarr\.json|_delta_log|_(SUCCESS|metadata)|part[-.]\d.*|[0-9a-f]{32}-\d+\..*"
    r"|.*-\d+-of-\d+\..*|(model_index|(tokenizer|adapter|generation)_config|dataset_(info|dict))\.json|MLmodel"
)
_PARTITIONS = re.compile(r"(/[^/=]+=[^/]*)+$")
_BUNDLE = re.compile(r".+\.(zarr|n5|parquet|lance|gdb)")
_MODEL = ("config.json", "model.safetensors", "pytorch_model.bin", "tf_model.h5")
_BESIDE = re.compile(r"(\.(wal|shp|shx|dbf|prj|cpg|bai)|(?<=\.onnx)[._]data)$")
_SERIAL = re.compile(r"[0-9a-f-]{8,}|\d+")
_FIGURES = (".png", ".jpg", ".jpeg", ".svg", ".pdf", ".html")
_LINES = (".log", ".txt", ".csv", ".tsv", ".jsonl", ".ndjson", ".out")


def danger(path: str) -> str:
    """Why a file of this name isn't data: `code`, `pickle`, `page`, `obeyed` or `unknown`."""
    name = name_of(path := path.casefold())
    if (suffix := name.rpartition(".")[2]) not in _DATA:
        suffix = (bare := _PACKED.sub("", name)).rpartition(".")[2]
        if not (
            _DATA_NAME.fullmatch(name) or _DATA_NAME.fullmatch(bare) or (suffix in _DATA and "." in bare)
        ):
            return _DANGER.get(suffix, "unknown")
    elif "." not in name:
        return "unknown"
    is_obeyed = (
        _OBEYED.fullmatch(path) if suffix in ("txt", "json") else is_obeyed_folder(path[: -len(name) - 1])
    )
    return "obeyed" if is_obeyed else ""


@lru_cache(64)
def is_obeyed_folder(path: str) -> bool:
    return bool(_OBEYED.fullmatch(f"{path.casefold()}/"))


def is_lines(path: str) -> bool:
    """Whether two writers may each add to it."""
    return path.casefold().endswith(_LINES)


class Bundles:
    """The folders that are one thing: a dataset, a store or a model. One stays so while its parts are replaced."""

    def __init__(self) -> None:
        self._folders: set[str] = set()
        self._models: dict[str, set[str]] = {}

    def see(self, path: str, is_folder: bool) -> None:
        folder, _, name = path.rpartition("/")
        if is_folder and _BUNDLE.fullmatch(name):
            self._folders.add(path)
        if _OF_A_BUNDLE.fullmatch(name) or ("=" in folder and name.endswith((".parquet", ".orc", ".arrow"))):
            self._folders.add(_PARTITIONS.sub("", folder))
        elif name in _MODEL:
            (found := self._models.setdefault(folder, set())).add(name)
            if len(found) > 1:
                self._folders.add(folder)

    def around(self, path: str, start: str) -> str:
        """The outermost that is or holds a path. The notebook's folder `start` is none, nor one above it."""
        found = ""
        while path and self._folders:
            if path in self._folders and not f"{start}/".startswith(f"{path}/"):
                found = path
            path = path.rpartition("/")[0]
        return found

    def unit(self, path: str, start: str) -> str:
        """What lands or is held as one: a bundle, or a folder's files that differ only in a number or a journal."""
        if (bundle := self.around(path, start)) or path.endswith(_FIGURES):
            return bundle or path
        folder, _, name = path.rpartition("/")
        return f"{folder}/{_SERIAL.sub('#', _BESIDE.sub('', name))}/"
