"""The plugin behind the `at_least` marker: fails a run in which too many cases were skipped."""

from collections import Counter

import pytest

NO_GPU = "needs a GPU"


class PassCount:
    def __init__(self):
        self._ran, self._passed = Counter(), Counter()

    def pytest_itemcollected(self, item):
        # Reports carry these from pytest-xdist's workers to the one process that sees them all.
        if floor := item.get_closest_marker("at_least"):
            item.user_properties.append(("at_least", (*floor.args, floor.kwargs["of"])))

    def pytest_runtest_logreport(self, report):
        floor = dict(report.user_properties).get("at_least")
        if floor is None or (report.skipped and report.longrepr[2].endswith(f": {NO_GPU}")):
            return
        if report.when == "call" or (report.when == "setup" and not report.passed):
            test = (report.nodeid.partition("[")[0], *floor)
            self._ran[test] += 1
            self._passed[test] += report.passed

    def _shortfalls(self):
        return [
            f"{name}: {self._passed[name, fewest, cases]} of {ran} passed, but {fewest} used to"
            for (name, fewest, cases), ran in self._ran.items()
            if ran >= cases and self._passed[name, fewest, cases] < fewest
        ]

    def pytest_sessionfinish(self, session):
        if self._shortfalls():
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        for shortfall in self._shortfalls():
            terminalreporter.write_line(f"FAILED {shortfall}", red=True)
