import json
from pathlib import Path

import nbformat
import pytest

from zeish_kernel.store.store import Store

SIZE = ("--memory", "2G", "--vcpus", "1")
TOUR = Path(__file__).parents[2] / "notebooks" / "tour.ipynb"


def test_the_tour_runs_and_prints_its_outputs(zeish, template, tmp_path):
    (tmp_path / "tour.ipynb").write_bytes(TOUR.read_bytes())
    printed = zeish("run", "tour.ipynb", "-o", "done.ipynb", *SIZE).stdout
    assert printed.index("10 rows; the file exists: False") < printed.index("569 rows; the file exists: True")
    assert "3 of 3 succeeded" in printed and printed.count("[image/png]") == 3
    assert (
        "DataFrame 569 × 31 → DataFrame 10 × 31" in printed and "(28.11, 'an hour of other work')" in printed
    )
    assert "this machine holds a tree of depth" in printed
    nbformat.validate(nbformat.read(tmp_path / "done.ipynb", 4))

    listed = json.loads(zeish("snapshots", "tour.ipynb", "--json").stdout)
    assert ["loaded"] in [snapshot["names"] for snapshot in listed]
    used = json.loads(zeish("du", "--json").stdout)
    assert (
        used["total"] > used["kinds"]["images"] > used["notebooks"][str(tmp_path / "tour.ipynb")]["named"] > 0
    )
    assert "of their 3 TiB (`store_limit`)" in zeish("du", ZEISH_STORE_LIMIT="3T").stdout
    (tmp_path / "other.ipynb").write_text("{}")
    zeish("snapshots", "mv", "tour.ipynb", "other.ipynb")
    assert "loaded" in zeish("snapshots", "other.ipynb").stdout
    zeish("snapshots", "rm", "loaded", "--scope", "other.ipynb")
    assert "loaded" not in zeish("snapshots", "other.ipynb").stdout


def test_a_script_that_fails_fails_the_command_and_cannot_drive_the_terminal(zeish, template, tmp_path):
    (tmp_path / "job.py").write_text("print('a\\x1b]52;c;b\\x07')\n1 / 0\n")
    done = zeish("run", "job.py", *SIZE, status=1)
    assert done.stdout == "a]52;c;b\n" and "ZeroDivisionError" in done.stderr


def test_doctor_says_which_vmm_and_why(zeish, template):
    report = json.loads(zeish("doctor", "--json", ZEISH_VMM="auto").stdout)
    findings = {finding["name"]: finding for finding in report["findings"]}
    assert report["ok"] and report["vmm"] == ("firecracker" if findings["Firecracker"]["ok"] else "qemu")
    assert findings["Firecracker"]["detail"] in findings["VMM"]["detail"]
    assert all(finding["cure"] for finding in findings.values() if not finding["ok"])


@pytest.mark.full
def test_doctor_tests_a_kernel_and_leaves_nothing(zeish, template, home):
    printed = zeish("doctor", "--test", ZEISH_MEMORY="2G", ZEISH_VCPUS="1").stdout
    rows = {line[6:31].strip(): line for line in printed.partition("\n\n")[2].splitlines()[1:]}

    assert {"Start", "Restore", "Fork of 2", "Isolation", "Jail"} < rows.keys()
    assert all(line.startswith("ok ") for line in rows.values())
    assert (rows["Start"].count(" ms"), rows["Restore"].count(" ms")) == (2, 1)
    with Store(home) as store:
        assert not store.db.connection.execute("SELECT 1 FROM refs WHERE scope GLOB 'doctor-*'").fetchall()


def test_doctor_gives_the_command_for_a_missing_program(zeish, tmp_path):
    (tmp_path / "dnf").touch(0o755)
    printed = zeish("doctor", status=1, home=tmp_path / "home", PATH=str(tmp_path)).stdout
    assert "dnf install -y qemu-system-x86-core`" in printed and "FAIL  VMM" in printed


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run absent.ipynb", "absent.ipynb (No such file"),
        ("run broken.ipynb", "give a notebook or a Python script"),
        ("install --memory 2", "with its unit"),
        ("install --name a/b", "can't name a kernelspec"),
        ("export nothing", "There is no snapshot 'nothing'"),
        ("import broken.ipynb", "`zeish export` didn't write it"),
        ("snapshots mv one", "write one of"),
        ("snapshots absent.ipynb", "No notebook or scope"),
    ],
)
def test_an_error_is_one_sentence(zeish, tmp_path, words, message):
    (tmp_path / "broken.ipynb").write_text("{not json, and longer than an archive's opening")
    error = zeish(*words.split(), status=1, home=tmp_path / "home").stderr
    assert message in error and error.count("\n") == 1
