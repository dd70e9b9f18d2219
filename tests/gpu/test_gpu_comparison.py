"""A wait that holds the thread raises for a mismatch itself. Each test starts its own ranks."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import rsccl
from faults.common import caught, expect
from gpu.common import LONG_ENOUGH, failure, started

pytestmark = pytest.mark.gpu

BLOCKING = {"TORCH_NCCL_BLOCKING_WAIT": "1"}


def _reductions(me, **how):
    op = dist.ReduceOp.MAX if me.rank == 1 else dist.ReduceOp.SUM
    return dist.all_reduce(me.tensor([1.0]), op, **how)


def _dtypes(me):
    dist.all_reduce(me.tensor([1], torch.int32 if me.rank == 1 else torch.float32))


@pytest.mark.parametrize(
    ("size", "call", "words"),
    [
        (2, _reductions, ["SUM", "MAX"]),
        (2, _dtypes, ["float32", "int32"]),
        # Rank 3 is no neighbour of the one that differs.
        (4, _reductions, ["SUM", "MAX"]),
    ],
)
def test_under_blocking_wait_the_call_that_differs_raises(launch, path, size, call, words):
    ranks = started(launch, size, env=BLOCKING, path=path)
    expect(ranks.run(caught, call, timeout=LONG_ENOUGH), "ranks disagree", *words)


def _wait_with_a_limit(me):
    _reductions(me, async_op=True).wait(timedelta(seconds=20))


def _barrier(me):
    _reductions(me)
    dist.barrier()


@pytest.mark.parametrize("wait", [_wait_with_a_limit, _barrier])
def test_any_wait_that_holds_the_thread_raises(launch, wait):
    expect(started(launch).run(caught, wait, timeout=LONG_ENOUGH), "SUM", "MAX")


def _transfer(me, count=1, tag=0):
    tensor = torch.full([count], me.rank + 1.0, device=me.device)
    (dist.recv if me.rank else dist.send)(tensor, 1 - me.rank, tag=tag)
    return tensor[0].item()


def _differ(me, what):
    time.sleep(0.3 * (me.rank == 0))
    _transfer(me, **{what: 1 + me.rank})


@pytest.mark.parametrize(
    ("what", "words"), [("tag", ["tag 1", "tag 2"]), ("count", ["1 x", "2 x"])]
)
def test_under_blocking_wait_a_pair_that_differs_raises(launch, path, what, words):
    ranks = started(launch, env=BLOCKING, path=path)
    ranks.run(_transfer)
    expect(ranks.run(caught, _differ, what, timeout=LONG_ENOUGH), *words)


def _send_and_leave(me):
    time.sleep(0.5 * me.rank)
    received = _transfer(me)
    dist.destroy_process_group()
    return received


def test_under_blocking_wait_a_sender_may_be_early_and_leave(launch, path):
    ranks = started(launch, env=BLOCKING, path=path)
    ranks.run(_transfer)
    assert ranks.run(_send_and_leave, timeout=LONG_ENOUGH) == [1, 1]


def _receive_in_the_other_order(me):
    """What rank 1 can read, by tag."""
    tensors = {tag: me.tensor([0.0 if me.rank else float(tag)]) for tag in (1, 2)}
    try:
        post, tags = (dist.irecv, (2, 1)) if me.rank else (dist.isend, (1, 2))
        for work in [post(tensors[tag], 1 - me.rank, tag=tag) for tag in tags]:
            work.wait()
    except dist.DistBackendError:
        torch.cuda.synchronize()
    return {tag: tensor.item() for tag, tensor in tensors.items()}


def test_on_a_shared_gpu_a_receive_never_gets_another_tags_data(launch):
    ranks = started(launch, path="mailboxes")
    ranks.run(_transfer)
    received = ranks.run(_receive_in_the_other_order, timeout=LONG_ENOUGH)[1]
    assert received[1] in (0, 1) and received[2] in (0, 2), received


def _sum_against_average(me, count, algo):
    tensor = torch.full([count], me.rank + 1.0, device=me.device)
    op = dist.ReduceOp.AVG if me.rank else dist.ReduceOp.SUM
    rsccl.Communicator.of().all_reduce(tensor, op, algo=algo)
    torch.cuda.synchronize()
    return tensor.unique().tolist(), failure(me)


@pytest.mark.parametrize(
    ("link", "algo", "count"),
    [("peer", "broadcast_sum", 9), ("peer", "two_shot", 9), ("host", "relay", 1 << 20)],
)
def test_in_rsccls_own_kernels_a_mismatch_yields_no_data(launch, link, algo, count):
    results = started(launch, path=link).run(_sum_against_average, count, algo, timeout=LONG_ENOUGH)
    assert [values for values, _ in results] == [[1], [2]]
    assert all("SUM" in message and "AVG" in message for _, message in results)


def _replay_another_graph(me):
    tensors, graphs = [me.tensor([me.rank + 1.0] * count) for count in (1, 2)], []
    for tensor in tensors:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            dist.all_reduce(tensor)
    graphs[me.rank].replay()
    torch.cuda.synchronize()
    return torch.cat(tensors).unique().tolist(), failure(me)


def test_replays_that_differ_yield_no_data_either(launch):
    results = started(launch, path="host").run(_replay_another_graph, timeout=LONG_ENOUGH)
    assert [values for values, _ in results] == [[1], [2]]
    assert all("ranks disagree" in message for _, message in results)
