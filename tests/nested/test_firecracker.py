"""Each test that needs the real Firecracker, reported as a test of this run. One inner pytest runs all."""

import json
import os
import sys
from dataclasses import asdict

import pytest

from nested import suite
from nested.suite import Result
from zeish_kernel.base.locks import locked

pytestmark = [pytest.mark.vm, pytest.mark.nested, pytest.mark.timeout(2 * 3600)]


def pytest_generate_tests(metafunc):
    if "inner" in metafunc.fixturenames:
        selection = metafunc.config.option.markexpr
        # Collecting takes a second process, which the quick subset shouldn't wait for.
        unwanted = " or " not in selection and any(f"not {mark}" in selection for mark in ("nested", "vm"))
        ids = [] if unwanted else suite.collect()
        metafunc.parametrize("inner", ids, ids=[id.removeprefix("tests/") for id in ids])


@pytest.fixture(scope="module")
def results(request, tmp_path_factory, home) -> dict[str, Result]:
    chosen = (getattr(item, "callspec", None) for item in request.session.items if item.path == request.path)
    ids = [spec.params["inner"] for spec in chosen if spec]
    # The workers of one xdist run share this folder, so the first runs the suite for all of them.
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "firecracker.json"
    with locked(shared.with_suffix(".lock")):
        if not shared.exists():
            with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
                found = suite.run(ids, home, _show)
            shared.write_text(json.dumps({id: asdict(result) for id, result in found.items()}))
    found = {id: Result(**result) for id, result in json.loads(shared.read_text()).items()}
    assert any(result.outcome != "skipped" for result in found.values()), (
        "Every test on Firecracker was skipped."
    )
    return found


def _show(output: bytes) -> None:
    sys.stderr.write(output.decode(errors="replace"))
    sys.stderr.flush()


def test_on_firecracker(inner, results):
    result = results[inner]
    if result.outcome == "skipped":
        pytest.skip(result.detail)
    if result.outcome != "passed":
        pytest.fail(result.detail, pytrace=False)
