import pytest


@pytest.fixture(params=["nccl", "kernel", "mailboxes"])
def path(request):
    """What carries the all-reduce."""
    return request.param
