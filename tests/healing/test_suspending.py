"""A group that gives its memory back."""

import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rsccl
from faults.common import caught, expect

MIB = 2**20


def _sleep_and_wake(me):
    comm = rsccl.Communicator.of()
    work = dist.all_reduce(total := me.tensor([me.rank + 1]), async_op=True)
    for _ in range(2):
        comm.suspend()
    assert work.is_completed() and total.item() == 3
    stats = comm.memory_stats()
    assert (stats["suspended"], stats["links"], stats["pinned"]) == (1, 0, 0)
    assert stats["total"] == stats["suspend"] + stats["persist"]
    for call in (
        dist.barrier,
        lambda: dist.all_reduce(total),
        lambda: comm.send(total, 1 - me.rank),
    ):
        with pytest.raises(dist.DistBackendError, match=r"is suspended; .* call resume\(\)"):
            call()
    for _ in range(2):
        comm.resume()
    dist.all_reduce(total)
    return total.item(), comm.memory_stats()["suspended"]


def test_a_suspended_group_refuses_calls_until_it_resumes(ranks, device):
    assert ranks(2, device).run(_sleep_and_wake) == [(6, 0)] * 2


def _suspend_alone(me):
    me.init()
    rsccl.Communicator.of().suspend() if me.rank == 0 else dist.barrier()


def test_a_rank_that_suspends_alone_is_a_mismatch(ranks):
    expect(ranks(2, backend=None).run(caught, _suspend_alone), "disagree")


def _suspend_with_a_send_under_way(me):
    with rsccl.Communicator.of().subgroup([0, 1]) as comm:
        tensor = torch.full([4], me.rank + 1.0, device="cuda")
        if me.rank == 0:
            comm.send(tensor, 1)
        with pytest.raises(ValueError, match="1 of its CUDA sends would be lost"):
            comm.suspend()
        if me.rank == 1:
            comm.recv(tensor, 0)
        comm.suspend()
        return tensor.tolist()


@pytest.mark.gpu
def test_a_send_that_has_not_been_received_keeps_the_group_awake(shared_gpu):
    assert shared_gpu(2).run(_suspend_with_a_send_under_way) == [[1] * 4] * 2


def _used(me):
    """By all processes on the GPU, once the ranks are in step."""
    torch.cuda.synchronize()
    dist.barrier(me.group("gloo"))
    time.sleep(0.1)
    free, total = torch.cuda.mem_get_info()
    dist.barrier(me.group("gloo"))
    return total - free


def _exchange(me, comm, tensor, received):
    comm.all_reduce(tensor)
    comm.broadcast(tensor, 0)
    comm.send_recv([(tensor, 1 - me.rank)], [(received, 1 - me.rank)])


def _communicator(me, link):
    if link != "tcp":
        options = rsccl.Options(local_transport=link)
        return rsccl.Communicator.of().subgroup([0, 1], options=options)
    with mock.patch.dict(os.environ, RSCCL_HOST_ID=f"host{me.rank}"):
        options = rsccl.Options(network_transport=link)
        return rsccl.Communicator.of().subgroup([0, 1], options=options)


def _replay_across_sleep(me, link):
    """Gives the MiB that a rank's group holds awake and suspended, and its own count when awake."""
    tensor, received = torch.zeros(2, MIB, device="cuda")
    before = _used(me)
    with _communicator(me, link) as comm:
        _exchange(me, comm, tensor, received)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            _exchange(me, comm, tensor, received)
        for value in (1.0, 2.0):
            awake, stats = _used(me), comm.memory_stats()
            comm.suspend()
            asleep = _used(me)
            comm.resume()
            tensor.fill_(value + me.rank)
            graph.replay()
            assert received.unique().tolist() == [2 * value + 1]
        del graph
        comm.suspend()
        if link == "peer":
            # An abort would fail a rank that is still suspending.
            dist.barrier(me.group("gloo"))
            comm.abort()
    return (awake - before) / 2 / MIB, (asleep - before) / 2 / MIB, stats


@pytest.mark.gpu
@pytest.mark.parametrize("link", ["auto", "peer", "host", "tcp"])
def test_a_graph_replays_after_the_memory_has_been_away(shared_gpu, link):
    for _, _, stats in shared_gpu(2).run(_replay_across_sleep, link):
        assert stats["pinned" if link in ("host", "tcp") else "links"] > 0


@pytest.mark.gpu_alone
@pytest.mark.parametrize("link", ["auto", "peer", "host"])
def test_a_suspended_group_holds_under_4_mib(shared_gpu, link):
    # The first group loads the kernels, which stay with the process.
    awake, asleep, stats = [shared_gpu(2).run(_replay_across_sleep, link) for _ in range(2)][1][0]
    assert asleep < 4 and stats["links"] / MIB <= awake + 2
    assert link == "host" or stats["links"] > 4 * MIB
