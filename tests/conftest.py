"""The fixtures that all tests share. docs/testing.md describes them."""

import contextlib
import functools

import pytest
import torch

from harness import Pools, Ranks, rank
from harness.pass_count import NO_GPU, PassCount
from rsccl import _launcher

MPS_CLIENT = pytest.StashKey[dict]()
gpu_count = functools.cache(_launcher.gpu_count)


def pytest_addoption(parser):
    parser.addoption(
        "--mps", action="store_true", help="run pooled GPU ranks under MPS: much faster on one GPU"
    )


def pytest_configure(config):
    config.pluginmanager.register(PassCount())
    client = {}
    if hasattr(config, "workerinput"):
        client = config.workerinput["mps"]
    elif config.getoption("--mps"):
        daemon = contextlib.ExitStack()
        config.add_cleanup(daemon.close)
        client = daemon.enter_context(_launcher.mps())
    config.stash[MPS_CLIENT] = client


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """pytest-xdist's workers share one daemon, since two would take turns on the GPU."""
    node.workerinput["mps"] = node.config.stash[MPS_CLIENT]


def pytest_runtest_setup(item):
    needs_gpu = any(marker.name.startswith("gpu") for marker in item.iter_markers())
    if needs_gpu and gpu_count() == 0:
        pytest.skip(NO_GPU)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def mps_client(pytestconfig):
    """The variables that put a process under `--mps`'s daemon; empty without that option."""
    return pytestconfig.stash[MPS_CLIENT]


@pytest.fixture(scope="session")
def ranks(mps_client):
    """`ranks(size, device, backend)` gives running ranks that other tests use too."""
    with contextlib.closing(Pools(mps_client)) as pools:
        yield pools


@pytest.fixture
def shared_gpu(ranks):
    """`shared_gpu(size)` gives ranks that all use the first GPU, with no setting and no MPS."""

    def start(size):
        # The variable only keeps these ranks apart from those of CPU tests.
        started = ranks(size, env={"ON_FIRST_GPU": "1"})
        started.run(rank.take_first_gpu)
        return started

    return start


@pytest.fixture
def launch():
    """`launch(size, ...)` starts `Ranks` for this test alone, outside MPS, and kills them after."""
    with contextlib.ExitStack() as stack:

        def start(*args, **kwargs):
            started = Ranks(*args, **kwargs)
            stack.callback(started.kill)
            return started

        yield start


@pytest.fixture
def peer_memory_nccl(mps_client):
    """The variables with which NCCL joins two ranks through peer memory, on one GPU if need be."""
    if gpu_count() >= 2:
        return {}
    if not mps_client or torch.cuda.nccl.version() < (2, 30, 3):
        pytest.skip("needs two GPUs, or --mps and NCCL 2.30.3")
    return {"NCCL_HOSTID": "one host", **_launcher.nccl_sharing_environment(24)}
