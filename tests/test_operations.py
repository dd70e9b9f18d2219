"""The operations that tests/properties leaves out, and calls that must be refused."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed.distributed_c10d import _coalescing_manager

from harness.checks import counting, same


def objects_go_through_every_collective(me):
    own = {"rank": me.rank, "padding": "x" * 100_000 * me.rank}
    everyone = [None] * me.size
    dist.all_gather_object(everyone, own)
    same([len(each["padding"]) for each in everyone], [0, 100_000])
    gathered = [None] * me.size if me.rank == 1 else None
    dist.gather_object(own, gathered, 1)
    same(gathered, everyone if me.rank == 1 else None)
    shared = [own]
    dist.broadcast_object_list(shared, 1, device=me.device)
    same(shared, everyone[1:])
    dist.scatter_object_list(shared, everyone if me.rank == 0 else None, 0)
    same(shared, [own])


def _sparse(me, rank, rows):
    indices = me.tensor([[[0, 3, 3], [3, 4]][rank][:rows]], torch.int64)
    values = torch.full((indices.shape[1], 2), rank + 1.0, device=me.device)
    return torch.sparse_coo_tensor(indices, values, (6, 2), check_invariants=True)


def sparse_tensors_are_summed(me):
    for rows in ((3, 2), (0, 2), (0, 0)):
        expected = sum(_sparse(me, rank, rows[rank]).to_dense() for rank in range(2))
        tensor = _sparse(me, me.rank, rows[me.rank])
        dist.all_reduce(tensor)
        same(tensor.to_dense(), expected)
        work = dist.all_reduce(_sparse(me, me.rank, rows[me.rank]), async_op=True)
        same(work.get_future().wait()[0].to_dense(), expected)


def the_coalescing_manager_takes_a_device(me):
    for async_ops in (False, True):
        tensors = [me.tensor([1.0]), me.tensor([2.0, 3.0])]
        with _coalescing_manager(device=me.device, async_ops=async_ops) as manager:
            for tensor in tensors:
                dist.all_reduce(tensor)
        manager.wait()
        same(tensors, [[2], [4, 6]])


def the_coalescing_manager_takes_other_operations_and_none(me):
    tensors = [me.tensor([me.rank]), me.tensor([me.rank + 0.5])]
    with _coalescing_manager(device=me.device, async_ops=True) as manager:
        for root, tensor in enumerate(tensors):
            dist.broadcast(tensor, root, async_op=True)
    manager.wait()
    same(tensors, [[0], [1.5]])
    with _coalescing_manager(device=me.device):
        pass


def a_coalesced_call_may_mix_types(me):
    tensors = [me.tensor([1.5]), me.tensor([2]), me.tensor([3], torch.int16)]
    dist.group.WORLD.allreduce_coalesced(tensors).wait()
    same(tensors, [[3], [4], [6]])


def gathered_tensors_may_be_stacked_or_concatenated(me):
    for shape in ((2, 3), (6,)):
        whole = torch.zeros(shape, device=me.device)
        dist.all_gather_into_tensor(whole, me.tensor([1.0, 2, 3]) * (me.rank + 1))
        same(whole.flatten(), [1, 2, 3, 2, 4, 6])
        part = me.tensor([0.0] * 3)
        dist.reduce_scatter_tensor(part, whole)
        same(part, [[2, 4, 6], [4, 8, 12]][me.rank])


def gather_fills_one_tensor(me):
    if not hasattr(dist, "gather_single"):
        pytest.skip("this torch has no gather_single")
    whole = me.tensor([0] * 4) if me.rank == 1 else None
    dist.gather_single(me.tensor([me.rank, 5]), whole, 1)
    same(whole, [0, 5, 1, 5] if me.rank == 1 else None)


def operations_are_counted(me):
    with counting() as counts:
        for _ in range(3):
            dist.all_reduce(me.tensor([1]))
        dist.broadcast(me.tensor([1]), 0, async_op=True).wait()
    same(counts, {"all_reduce": 3, "broadcast": 1})


def bad_calls_are_refused_and_the_group_goes_on(me):
    def ones(*shape, dtype=torch.float32):
        return torch.ones(shape, dtype=dtype, device=me.device)

    world, three = dist.group.WORLD, ones(3)
    for complaint, function, *arguments in [
        ("BAND.*float32", dist.all_reduce, three, ReduceOp.BAND),
        ("AVG.*bool", dist.all_reduce, ones(3, dtype=torch.bool), ReduceOp.AVG),
        ("PREMUL_SUM.*int64", dist.all_reduce, three.long(), dist._make_nccl_premul_sum(2.0)),
        ("one tensor a rank", world.allreduce, [three, ones(3)]),
        ("rank 2", world.broadcast, three, 2),
        ("rank -1", world.reduce, three, -1),
        ("rank 7", world.send, [three], 7, 0),
        ("elements", dist.all_gather_into_tensor, ones(4), three),
        ("elements", dist.reduce_scatter_tensor, three, ones(5)),
        ("2 ranks", dist.all_gather, [three], three),
        ("float64|[Dd]ouble", dist.all_gather_into_tensor, ones(6, dtype=torch.float64), three),
        ("(?i)split|divid", dist.all_to_all_single, three, ones(3)),
        ("(?i)split", dist.all_to_all_single, three, ones(3), [1, 1], [1, 2]),
        ("(?i)split", dist.all_to_all_single, three, ones(3), [4, -1], [4, -1]),
        ("(?i)sparse", dist.all_reduce, three.to_sparse(), ReduceOp.MAX),
    ]:
        with pytest.raises((RuntimeError, ValueError, TypeError), match=complaint):
            function(*arguments)
    dist.all_reduce(three)
    same(three, [2, 2, 2])


@pytest.mark.parametrize(
    "case",
    [
        objects_go_through_every_collective,
        sparse_tensors_are_summed,
        the_coalescing_manager_takes_a_device,
        the_coalescing_manager_takes_other_operations_and_none,
        a_coalesced_call_may_mix_types,
        gathered_tensors_may_be_stacked_or_concatenated,
        gather_fills_one_tensor,
        operations_are_counted,
        bad_calls_are_refused_and_the_group_goes_on,
    ],
)
def test_on_two_ranks(ranks, device, case):
    ranks(2, device).run(case)


def _pass_barrier(me, kind):
    time.sleep(0.2 * (me.rank == 1))
    arrived = time.monotonic()
    if kind == "async":
        dist.barrier(async_op=True).wait()
    elif kind == "monitored":
        dist.monitored_barrier(timeout=me.timeout)
    else:
        dist.barrier(device_ids=[me.device.index] if me.device.type == "cuda" else None)
    return arrived, time.monotonic()


@pytest.mark.parametrize("kind", ["blocking", "async", "monitored"])
def test_nobody_leaves_a_barrier_before_all_arrive(ranks, device, kind):
    arrivals, departures = zip(*ranks(2, device).run(_pass_barrier, kind), strict=True)
    assert min(departures) >= max(arrivals)


def _miss_monitored_barrier(me):
    with pytest.raises(RuntimeError) as failure:
        dist.monitored_barrier(timeout=timedelta(seconds=0.3), wait_all_ranks=True)
    return str(failure.value)


def test_a_monitored_barrier_names_who_is_missing(launch):
    (message,) = launch(4).run(_miss_monitored_barrier, on=[0])
    assert "ranks 1-3" in message
