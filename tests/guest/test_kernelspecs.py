"""Where a kernel's command comes from."""

import json
import sys

import pytest

from zeish_guest.sandboxd import kernelspecs
from zeish_guest.sandboxd.calls import Refused


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setattr(kernelspecs, "_PREFIXES", (str(tmp_path),))

    def install(name, spec):
        (folder := tmp_path / "share/jupyter/kernels" / name).mkdir(parents=True)
        (folder / "kernel.json").write_text(spec if isinstance(spec, str) else json.dumps(spec))
        return folder

    return install


def test_python_has_one_even_with_no_file_and_other_languages_do_not(install):
    assert kernelspecs.find("python").python[0] == sys.executable
    with pytest.raises(Refused, match="no kernel for 'r'"):
        kernelspecs.find("r")


def test_python3_comes_first_and_keeps_its_flags_and_variables(install):
    install("another", {"language": "python", "argv": ["other"]})
    argv = ["/gone/bin/python", "-O", "-m", "ipykernel_launcher", "-f", "{connection_file}", "--debug"]
    install("python3", {"language": "Python", "argv": argv, "env": {"A": "1"}})
    spec = kernelspecs.find("python")
    assert (spec.python[0], spec.python[-1], spec.env) == (sys.executable, "-O", {"A": "1"})
    assert spec.arguments("k.json") == ["-f", "k.json", "--debug"]


@pytest.mark.parametrize("broken", ["{", "[]", '{"language": "r"}', '{"language": "r", "argv": []}'])
def test_a_broken_one_is_passed_over_and_any_other_command_is_run_as_it_stands(install, broken):
    install("a", broken)
    folder = install("ir", {"language": "R", "argv": ["R", "{resource_dir}/main.R", "{connection_file}"]})
    spec = kernelspecs.find("r")
    assert (spec.python, spec.arguments("k.json")) == ([], ["R", f"{folder}/main.R", "k.json"])
