"""Ranks for the libraries that care whether they share a GPU."""

import pytest
import torch

NVSHMEM_ON_ONE_HOST = {
    "NVSHMEM_REMOTE_TRANSPORT": "none",
    "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo",
    "NVSHMEM_DEBUG": "WARN",
}


@pytest.fixture
def gpus():
    return torch.cuda.device_count()


@pytest.fixture
def nccl_ranks(ranks):
    """Two ranks with no group, which the harness lets NCCL serve even on one GPU."""
    return ranks(2, "cuda", None)


@pytest.fixture
def pes(ranks, gpus, mps_client):
    """Two ranks with no group, on which all of NVSHMEM works."""
    if gpus < 2 and not mps_client:
        pytest.skip("needs two GPUs, or --mps")
    shares = {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "45"}
    return ranks(2, "cuda", None, env={**NVSHMEM_ON_ONE_HOST, **shares})


@pytest.fixture
def crowded_pes(ranks, gpus):
    """Two ranks with no group, each of which claims all of one GPU."""
    if gpus != 1:
        pytest.skip("needs a machine with exactly one GPU")
    return ranks(2, "cuda", None, env=NVSHMEM_ON_ONE_HOST)


@pytest.fixture
def symmetric_ranks(ranks):
    """`symmetric_ranks(flavour)` gives two ranks with no group, for torch's symmetric memory."""
    env = {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}

    def start(flavour, **more):
        # Torch reads the flavour when it is imported.
        chosen = {**env, "TORCH_SYMMMEM": flavour, **more}
        return ranks(2, "cuda", None, env=chosen, fresh=flavour == "NCCL")

    return start
