"""A pytest plugin for the inner run. It writes down each result, for the outer run to report."""

import json

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--record", help="the file that takes one JSON line for each phase of each test")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Recorder(config.getoption("record")))


class Recorder:
    def __init__(self, path: str) -> None:
        self._path = path
        open(path, "w").close()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        detail = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        if report.failed:
            detail += "".join(f"\n--- {title}\n{text}" for title, text in report.sections)
            print(f"\n{detail}", flush=True)  # the run's own summary may be many minutes away
        entry = {"id": report.nodeid, "phase": report.when, "outcome": report.outcome, "detail": detail}
        with open(self._path, "a") as record:
            record.write(json.dumps(entry) + "\n")
