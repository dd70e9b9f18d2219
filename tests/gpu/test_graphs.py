"""Capture and replay of CUDA graphs."""

import pytest
import torch
import torch.distributed as dist

import rsccl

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


@pytest.mark.parametrize("call", [_blocking, _async, _gathered, _emulated, _exchanged])
def test_each_replay_communicates_anew_over_tcp(ranks, call):
    assert ranks(2, "cuda", hosts=(0, 1)).run(_replay, call) == [[{11}, {22}, {33}]] * 2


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


def _wait_again(me):
    tensor = _blocking(me, torch.ones(1, device="cuda"))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work = dist.all_reduce(tensor, async_op=True)
        work.wait()
    graph.replay()
    work.wait()
    return tensor.item()


def test_a_captured_call_may_be_waited_for_again_after_a_replay(ranks):
    assert ranks(2, "cuda").run(_wait_again) == [4, 4]


def _replay_among_other_calls(me):
    comm = rsccl.Communicator.of()
    tensors = [torch.ones(1 << 22, device="cuda") for _ in range(4)]
    comm.all_reduce(tensors[0], algo="two_shot")
    graphs = [torch.cuda.CUDAGraph() for _ in range(2)]
    for graph, tensor in zip(graphs, tensors[1:], strict=False):
        with torch.cuda.graph(graph):
            comm.all_reduce(tensor, algo="two_shot")
            comm.all_reduce(tensor, algo="two_shot")
    streams = [torch.cuda.Stream() for _ in graphs]
    for which, tensor in enumerate(tensors):
        tensor.fill_(which + 1)
    torch.cuda.synchronize()
    for _ in range(5):
        # The ranks hold up different streams, so nothing but rsccl keeps the calls in one order.
        with torch.cuda.stream(streams[0] if me.rank else torch.cuda.current_stream()):
            torch.cuda._sleep(10_000_000)
        comm.all_reduce(tensors[0], algo="two_shot", async_op=True)
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        comm.all_reduce(tensors[3], algo="two_shot", async_op=True)
    torch.cuda.synchronize()
    return [tensor.unique().tolist() for tensor in tensors]


def test_replays_and_other_calls_keep_their_order_on_any_streams(ranks):
    wanted = [[2**5], [2 * 4**5], [3 * 4**5], [4 * 2**5]]
    assert ranks(2, "cuda").run(_replay_among_other_calls) == [wanted] * 2
