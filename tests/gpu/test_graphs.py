"""Capture and replay of CUDA graphs."""

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.gpu


def _blocking(me, tensor):
    dist.all_reduce(tensor)
    return tensor


def _async(me, tensor):
    dist.all_reduce(tensor, async_op=True).wait()
    return tensor


def _future(me, tensor):
    return dist.all_reduce(tensor, async_op=True).get_future().wait()[0]


def _strided(me, tensor):
    dist.all_reduce(tensor[::2], async_op=True).wait()
    return tensor[::2]


def _gathered(me, tensor):
    parts = [torch.empty_like(tensor) for _ in range(2)]
    dist.all_gather(parts, tensor)
    return parts[0] + parts[1]


def _emulated(me, tensor):
    narrow = tensor.to(torch.int16)
    dist.all_reduce(narrow)
    return narrow


def _exchanged(me, tensor):
    inbox = torch.empty_like(tensor)
    batch = [
        dist.P2POp(dist.isend, tensor, 1 - me.rank),
        dist.P2POp(dist.irecv, inbox, 1 - me.rank),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    return tensor + inbox


def _replay(me, add_over_ranks):
    source = torch.zeros(50, device="cuda")
    add_over_ranks(me, source.clone())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = add_over_ranks(me, source.clone())
    seen = []
    for step in (1, 2, 3):
        source.fill_(step * 10**me.rank)
        graph.replay()
        seen.append(set(total.tolist()))
    return seen


@pytest.mark.parametrize(
    "call", [_blocking, _async, _future, _strided, _gathered, _emulated, _exchanged]
)
def test_each_replay_communicates_anew(ranks, call):
    assert ranks(2, "cuda").run(_replay, call) == [[{11}, {22}, {33}]] * 2


@pytest.mark.parametrize("call", [_blocking, _async, _gathered, _emulated, _exchanged])
def test_each_replay_communicates_anew_on_a_shared_gpu(shared_gpu, call):
    assert shared_gpu(2).run(_replay, call) == [[{11}, {22}, {33}]] * 2


def _barrier_in_capture(me):
    tensor = _blocking(me, torch.ones(1, device="cuda"))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(dist.DistBackendError, match=r"barrier: .* graph cannot capture it"):
            dist.barrier()
        dist.all_reduce(tensor)
    graph.replay()
    dist.barrier()
    return tensor.item()


def test_a_barrier_is_refused_and_the_capture_goes_on(ranks):
    assert ranks(2, "cuda").run(_barrier_in_capture) == [4, 4]
