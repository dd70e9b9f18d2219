import pytest


@pytest.fixture(params=["nccl", "kernel", "mailboxes", "peer", "host", "tcp"])
def path(request):
    """What carries the all-reduce."""
    return request.param
