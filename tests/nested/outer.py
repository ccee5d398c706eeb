"""Reports each test of a driver's inner run as a test of this run."""

import json
import os
import sys
from dataclasses import asdict

import pytest

from nested import suite
from nested.suite import Result
from zeish_kernel.base.locks import locked

MARKS = [pytest.mark.vm, pytest.mark.nested, pytest.mark.timeout(2 * 3600)]
_results: dict[str, dict[str, Result]] = {}


def parametrize(metafunc, vmm: str) -> None:
    """Of the inner tests, only those marked `core` are no part of `full`."""
    selection = metafunc.config.option.markexpr
    # Collecting takes a second process, which a run that leaves this file out shouldn't wait for.
    unwanted = any(f"not {mark.name}" in selection for mark in metafunc.definition.iter_markers())
    ids = [] if unwanted else suite.collect(vmm, "core" if "not full" in selection else "")
    metafunc.parametrize("inner", ids, ids=[id.removeprefix("tests/") for id in ids])


def report(request, vmm: str, inner: str) -> None:
    """The first call runs all of this file's chosen tests, in one inner pytest."""
    if vmm not in _results:
        _results[vmm] = {}
        _results[vmm] = _run(request, vmm)
    results = _results[vmm]
    assert results, f"The inner run on {vmm} broke off: see this file's first failure."
    assert any(result.outcome != "skipped" for result in results.values()), f"Every test on {vmm} skipped."
    if (result := results[inner]).outcome == "skipped":
        pytest.skip(result.detail)
    if result.outcome != "passed":
        pytest.fail(result.detail, pytrace=False)


def _run(request, vmm: str) -> dict[str, Result]:
    chosen = (getattr(item, "callspec", None) for item in request.session.items if item.path == request.path)
    ids = [spec.params["inner"] for spec in chosen if spec]
    # The workers of one xdist run share this folder, so the first runs the suite for all of them.
    base = request.getfixturevalue("tmp_path_factory").getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / f"{vmm}.json"
    with locked(shared.with_suffix(".lock")):
        if not shared.exists():
            with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
                found = suite.run(vmm, ids, request.getfixturevalue("home"), _show)
            shared.write_text(json.dumps({id: asdict(result) for id, result in found.items()}))
    return {id: Result(**result) for id, result in json.loads(shared.read_text()).items()}


def _show(output: bytes) -> None:
    sys.stderr.write(output.decode(errors="replace"))
    sys.stderr.flush()
