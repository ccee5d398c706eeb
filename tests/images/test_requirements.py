"""Reading requirements on the host, where nothing of a package may run."""

import json
import subprocess
import sys
import venv

import pytest
from images.making import entry, layer, wheel

from zeish_kernel.errors import ImageError
from zeish_kernel.images.build import host_pip, requirements, steps
from zeish_kernel.images.build.build_env import INPUTS
from zeish_kernel.images.build.interpreter import Interpreter


def test_files_include_others_and_local_wheels(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/own.whl").touch()
    (tmp_path / "sub/more.txt").write_text("./own.whl\n-c limits.txt\n")
    (tmp_path / "sub/limits.txt").write_text("numpy<3\n", encoding="utf-16")
    (tmp_path / "top.txt").write_text("# note\nrich \\\n>=13  # why\n-r sub/more.txt\n")
    (run,) = requirements.gather(["six"], [tmp_path / "top.txt"])
    assert run.lines == ["rich  >=13", f"{INPUTS}/local/own.whl", "six"]
    assert run.constraints == ["numpy<3"]
    assert run.files == {"local/own.whl": tmp_path / "sub/own.whl"}


def test_hashed_requirements_get_a_run_of_their_own(tmp_path):
    (tmp_path / "lock.txt").write_text("six==1.16.0 --hash=sha256:00\n")
    runs = requirements.gather(["rich"], [tmp_path / "lock.txt"])
    assert [run.lines for run in runs] == [["six==1.16.0 --hash=sha256:00"], ["rich"]]


@pytest.mark.parametrize(
    ("line", "why"),
    [("-e .", "make a wheel"), ("-r r.txt", "includes itself"), ("-r no", "Can't read"), ("a.whl", "is no")],
)
def test_a_bad_file_says_why(tmp_path, line, why):
    (tmp_path / "r.txt").write_text(line)
    with pytest.raises(ImageError, match=why):
        requirements.gather([], [tmp_path / "r.txt"])


def test_an_environment_is_mirrored_without_what_no_index_has(tmp_path, monkeypatch):
    venv.create(tmp_path, symlinks=True)
    site = next(tmp_path.glob("lib/*/site-packages"))
    for name, version in (("torch", "2.1+cpu"), ("mine", "1"), ("Big_One", "3")):
        (site / f"{name}-{version}.dist-info").mkdir()
        (site / f"{name}-{version}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (site / "mine-1.dist-info/direct_url.json").write_text("{}")
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path))
    notes = []
    version, pins = requirements.mirror(requirements.current_python(), ["big-one"], notes.append)
    assert (version, pins.lines) == (sys.version_info[:2], ["torch==2.1"])
    assert notes == ["Leaving out mine, which was not installed from an index"]


def download(folder, name):
    python = Interpreter("python", (3, 99, 0), free_threaded=False, glibc=36, modules=frozenset())
    command = [
        sys.executable,
        "-P",
        host_pip.__file__,
        json.dumps(python.markers()),
        "download",
        "--no-index",
    ]
    command += ["--only-binary", ":all:", *python.pip_options(), "-f", folder, "-d", folder / "out", name]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_hosts_pip_judges_markers_for_the_images_python(tmp_path):
    wheel(tmp_path, "app", 'new; python_version >= "3.99"', 'old; python_version < "3.99"')
    wheel(tmp_path, "new")
    assert download(tmp_path, "app").returncode == 0
    assert {file.name.split("-")[0] for file in (tmp_path / "out").iterdir()} == {"app", "new"}


def test_the_hosts_pip_runs_no_setup_script(tmp_path):
    script = f"open({str(tmp_path / 'ran')!r}, 'w')".encode()
    source = layer(tmp_path / "sneak-1.tar", entry("sneak-1/setup.py", script))
    wheel(tmp_path, "app", f"sneak @ {source.as_uri()}")
    done = download(tmp_path, "app")
    assert "may not run on the host" in done.stdout + done.stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("version", "kept"), [((5, 5), False), ((6, 29), True), ((7, 4), True), ((8, 0), False)]
)
def test_an_ipykernel_that_the_guest_does_not_know_is_replaced(version, kept):
    python = Interpreter("/python", (3, 13, 0), False, 41, frozenset({"ipykernel", "cloudpickle"}), version)
    said = []
    assert steps.kernel_needs(python, said.append) == ([] if kept else ["ipykernel>=6.29,<8"])
    assert bool(said) != kept
