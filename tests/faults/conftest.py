import pytest

from faults.common import LAYOUTS


@pytest.fixture(autouse=True)
def traces(tmp_path, monkeypatch):
    """Where the test's ranks write their traces."""
    monkeypatch.setenv("RSCCL_TRACE_DIR", str(tmp_path / "traces"))
    return tmp_path / "traces"


@pytest.fixture(params=["shm", "tcp"])
def layout(request):
    """An `env` for `launch` that puts the ranks on one host, or each on its own."""
    return LAYOUTS[request.param]
