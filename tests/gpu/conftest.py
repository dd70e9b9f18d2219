import pytest

from rsccl import _launcher, _native


@pytest.fixture(params=["nccl", "kernel", "mailboxes", "peer", "host", "tcp"])
def path(request):
    """What carries the all-reduce."""
    return request.param


@pytest.fixture
def nccl_within_hosts(launch, mps_client):
    """`nccl_within_hosts(hosts, **variables)` gives ranks whose NCCL uses peer memory in a host."""

    def start(hosts, **variables):
        variables["RSCCL_LOCAL_TRANSPORT"] = "nccl"
        if _launcher.gpu_count() < len(hosts):
            if not mps_client or _native.nccl_version() < (2, 30, 3):
                pytest.skip("needs a GPU for each rank, or --mps and NCCL 2.30.3")
            variables.update(mps_client, **_launcher.nccl_sharing_environment(16))

        def environment(rank):
            return {**variables, "NCCL_HOSTID": f"host{hosts[rank]}"}

        return launch(len(hosts), "cuda", hosts=hosts, env=environment, timeout=30, fresh=True)

    return start
