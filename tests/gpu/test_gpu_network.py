"""CUDA tensors between ranks in network namespaces of their own."""

import os
import signal

import pytest
import torch.distributed as dist

from faults.namespaces import address, unplug, wire
from gpu.common import LONG_ENOUGH, RAISE, reduce_and_synchronize, shrink_and_reduce, warm_up

pytestmark = pytest.mark.gpu


def _join(me):
    os.environ.pop("RSCCL_HOST_ID", None)
    # Ranks with a GPU each would otherwise find a way around the network.
    os.environ.update(NCCL_HOSTID=f"host{me.rank}", NCCL_SOCKET_IFNAME="eth0", NCCL_IB_DISABLE="1")
    store = dist.TCPStore(address(0, 4), 29500, is_master=me.rank == 0, wait_for_workers=False)
    me.init(store=store, rank=me.rank, world_size=me.size)


@pytest.fixture(params=["nccl", "tcp"])
def three_hosts(launch, request):
    """Rank 0 holds the store."""
    ranks = launch(3, "cuda", None, env={**RAISE, "RSCCL_NETWORK_TRANSPORT": request.param})
    wire(ranks)
    ranks.run(_join)
    ranks.run(warm_up)
    return ranks


def test_each_side_of_a_partition_calls_the_other_unreachable_and_one_goes_on(three_hosts):
    three_hosts.run(warm_up, 3)
    unplug(three_hosts, 2)
    *many, alone = three_hosts.run(reduce_and_synchronize, timeout=LONG_ENOUGH)
    for message in many:
        assert "on host2.invalid, is unreachable" in message, message
    assert "ranks 0, 1" in alone and "is unreachable" in alone, alone
    assert three_hosts.run(shrink_and_reduce, 2, on=[0, 1]) == [3, 3]


def test_the_death_of_the_host_that_holds_the_store_is_named(three_hosts):
    three_hosts.start(reduce_and_synchronize, on=[1, 2])
    os.kill(three_hosts.pids[0], signal.SIGKILL)
    for message in three_hosts.results(on=[1, 2], timeout=LONG_ENOUGH):
        assert "rank 0, " in message and "died" in message, message
