"""Splits a run among processes without xdist, and keeps a journal from which a process that died is carried on."""

import faulthandler
import json
import sys
from pathlib import Path

import pytest

_LONGEST_TEST_SECONDS = 240
_BROKEN_DEVICE = 70


def pytest_addoption(parser):
    parser.addoption("--shard", default="1/1", metavar="I/N", help="run every Nth test")
    parser.addoption(
        "--journal", type=Path, metavar="FILE", help="add each test's start and outcome; skip the tests that it names"
    )


def pytest_configure(config):
    config.pluginmanager.register(_Shard(config.getoption("shard"), config.getoption("journal")))


class _Shard:
    def __init__(self, shard, journal):
        (self.number, self.count) = map(int, shard.split("/"))
        self.journal = journal

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        lines = self.journal.read_text().splitlines() if self.journal and self.journal.exists() else []
        begun = {json.loads(line)["test"] for line in lines if line.endswith("}")}  # Another shard may be writing.
        items[:] = [item for item in items[self.number - 1 :: self.count] if item.nodeid not in begun]

    def write(self, test, outcome, **details):
        if self.journal:
            with self.journal.open("ab", buffering=0) as file:
                file.write(json.dumps({"test": test, "outcome": outcome, **details}).encode() + b"\n")

    def pytest_collectreport(self, report):
        if report.failed:
            self.write(report.nodeid, "failed", message=report.longreprtext[-4000:])

    def pytest_runtest_logstart(self, nodeid):
        self.write(nodeid, "unfinished")
        self.reports = []
        if self.journal:
            faulthandler.dump_traceback_later(_LONGEST_TEST_SECONDS, exit=True, file=sys.__stderr__)

    def pytest_runtest_logreport(self, report):
        if self.journal:
            self.reports.append(report)

    def pytest_runtest_logfinish(self, nodeid):
        if not self.journal:
            return
        faulthandler.cancel_dump_traceback_later()
        worst = max(self.reports, key=lambda report: (report.failed, report.skipped))
        seconds = round(sum(report.duration for report in self.reports), 2)
        self.write(nodeid, worst.outcome, seconds=seconds, message=worst.longreprtext[-4000:])
        torch = sys.modules.get("torch")
        if worst.failed and torch and torch.cuda.is_initialized():
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                pytest.exit("a fault has made the device unusable for this process", _BROKEN_DEVICE)
