"""The guard on torch's suite: too many skips fail a whole run, and only a whole one."""

import pytest

from harness.commands import ROOT, python

CONFTEST = """
from pass_count import PassCount
def pytest_configure(config):
    config.pluginmanager.register(PassCount())
"""
TESTS = """
import pytest
@pytest.mark.parametrize("case", "abc")
@pytest.mark.at_least({}, of=3)
def test_it(case):
    if case == "c":
        pytest.skip("torch changed")
"""


@pytest.mark.parametrize(
    ("fewest", "arguments", "status"), [(2, [], 0), (3, ["-n2"], 1), (3, ["-knot b"], 0)]
)
def test_too_few_passes_fail_a_whole_run(tmp_path, fewest, arguments, status):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "pass_count.py").symlink_to(ROOT / "tests/harness/pass_count.py")
    (tmp_path / "test_it.py").write_text(TESTS.format(fewest))
    done = python("-m", "pytest", *arguments, cwd=tmp_path, check=False)
    assert done.returncode == status, done.stdout
    assert ("2 of 3 passed, but 3 used to" in done.stdout) == bool(status)
