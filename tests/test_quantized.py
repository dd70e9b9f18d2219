"""Quantized reductions, bit for bit beside the format as docs/quantization.md gives it."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist

import rsccl
from faults.common import set_timeout

BLOCK = 128
TOPS = {"fp8": (448.0, 416.0), "int8": (127.0, 126.0), "int4": (7.0, 6.0)}
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
SUM, AVG = dist.ReduceOp.SUM, dist.ReduceOp.AVG

sizes = pytest.mark.parametrize("size", [2, 3])


def rounded(values, algo):
    """`values` after one trip through the format, in float32."""
    blocks = torch.nn.functional.pad(values.float(), (0, -len(values) % BLOCK)).view(-1, BLOCK)
    finite = blocks.isfinite()
    most = blocks.abs().where(finite, 0).amax(1, keepdim=True)
    top = torch.where(finite.all(1, keepdim=True), *TOPS[algo])
    scale = (most.clamp(max=float.fromhex("0x1.ffffep127")) / top).clamp(min=2.0**-126)
    levels = blocks * (1 / scale)
    levels = levels.to(torch.float8_e4m3fn).float() if algo == "fp8" else levels.round()
    return (levels * scale).where(finite, blocks).flatten()[: len(values)]


def reduced(inputs, algo, op, *, again):
    total = sum(rounded(values, algo) for values in inputs) / (len(inputs) if op == AVG else 1)
    return (rounded(total, algo) if again else total).to(inputs[0].dtype)


def all_reduced(inputs, algo, op=SUM):
    return reduced(inputs, algo, op, again=len(inputs) > 2)


def normal(size, count, dtype=torch.float32, seed=0):
    """Each rank's input."""
    return torch.randn(size, count, generator=torch.Generator().manual_seed(seed)).to(dtype)


def awkward(size, dtype):
    """Blocks of zeros, of the extremes of `dtype`, of any bits at all, and with inf and NaN."""
    info, inputs = torch.finfo(dtype), normal(size, 12 * BLOCK, dtype).view(size, -1, BLOCK)
    inputs[:, 0] = 0
    inputs[:, 1] *= info.tiny / 8
    inputs[0, 2, :2] = torch.tensor([info.max, info.min])
    inputs[:, 3, 5] = info.max
    inputs[-1, 4, 70] = math.inf
    inputs[0, 5, :3] = torch.tensor([-math.inf, math.nan, math.inf])
    inputs[-1, 5, 0] = math.inf
    inputs[0, 6] = math.nan
    inputs[:, 7] = torch.arange(BLOCK) / 2
    inputs[:, 7, 0] = 127
    inputs[:, 8] *= torch.logspace(-7, 0, BLOCK)
    inputs[:, 9:].view(torch.uint8).random_(256, generator=torch.Generator().manual_seed(0))
    return inputs.flatten(1)


def check(actual, expected, *case):
    expected = expected.to(actual.device)
    wrong = ((actual != expected) & ~(actual.isnan() & expected.isnan())).nonzero().flatten()
    at = wrong[:6]
    assert len(wrong) == 0, (
        f"{case}: {len(wrong)} of {len(actual)} differ; at {at.tolist()} it is "
        f"{actual[at].tolist()}, not {expected[at].tolist()}"
    )


def _all_reduce(me):
    comm = rsccl.Communicator.of()
    for algo, dtype in itertools.product(TOPS, DTYPES):
        cases = [normal(me.size, count, dtype) for count in (0, 1, 129, 1536, 5003)]
        for index, inputs in enumerate([*cases, *[awkward(me.size, dtype)] * 2]):
            op = (SUM, AVG)[index % 2]
            # The tensor is aligned only for its type, and lies between two that must not change.
            padded = torch.nn.functional.pad(inputs[me.rank], (1, 1), value=9).to(me.device)
            comm.all_reduce(padded[1:-1], op, algo=algo)
            check(padded[1:-1], all_reduced(inputs, algo, op), algo, dtype, op, index)
            assert padded[0] == padded[-1] == 9


@sizes
def test_all_reduce_gives_every_rank_the_bits_of_the_format(ranks, device, size):
    ranks(size, device).run(_all_reduce)


def _reduce_scatter(me):
    comm = rsccl.Communicator.of()
    for algo, dtype in itertools.product(TOPS, DTYPES):
        for op, counts in [(SUM, [300] * 5), (AVG, [1000, 0, 131, 1, 512]), (SUM, [0] * 5)]:
            parts = [normal(me.size, counts[owner], dtype, owner) for owner in range(me.size)]
            given = [part[me.rank].to(me.device, copy=True) for part in parts]
            output = torch.empty_like(given[me.rank])
            comm.reduce_scatter(output, given, op, algo=algo)
            check(output, reduced(parts[me.rank], algo, op, again=False), algo, dtype, counts)
        inputs = awkward(me.size, dtype)
        whole = inputs[me.rank].repeat(me.size).to(me.device)
        own = whole.chunk(me.size)[me.rank]
        comm.reduce_scatter(own, whole, AVG, algo=algo, async_op=True).wait()
        check(own, reduced(inputs, algo, AVG, again=False), algo, dtype, "in place")


@sizes
def test_reduce_scatter_rounds_once(ranks, device, size):
    ranks(size, device).run(_reduce_scatter)


def _in_pieces(me):
    comm, inputs = rsccl.Communicator.of(), normal(me.size, 37 * BLOCK)
    repeats = 7500 if me.device.type == "cuda" else 500
    given = inputs[me.rank].to(me.device).repeat(repeats)
    output = torch.empty_like(given)
    comm.all_reduce(given, out=output, algo="int4", async_op=True).wait()
    check(output, all_reduced(inputs, "int4").to(me.device).repeat(repeats), "all_reduce")
    check(given, inputs[me.rank].to(me.device).repeat(repeats), "the input")
    comm.reduce_scatter(output, [given] * me.size, algo="int8")
    expected = reduced(inputs, "int8", SUM, again=False)
    check(output, expected.to(me.device).repeat(repeats), "reduce_scatter")


@sizes
def test_a_tensor_larger_than_the_scratch_space(ranks, device, size):
    ranks(size, device).run(_in_pieces)


@pytest.mark.parametrize("hosts", ["a", "ab", "abaca"])
def test_the_bits_are_the_same_on_any_hosts(launch, hosts):
    group = launch(len(hosts), env=lambda rank: {"RSCCL_HOST_ID": hosts[rank]})
    for function in (_all_reduce, _reduce_scatter, _in_pieces):
        group.run(function)


@pytest.mark.gpu
def test_the_bits_are_the_same_on_a_shared_gpu(shared_gpu):
    for function in (_all_reduce, _reduce_scatter):
        shared_gpu(3).run(function)


def _error(me, algo):
    inputs = normal(me.size, 100_000).to(me.device)
    exact = inputs.sum(0)
    rsccl.Communicator.of().all_reduce(inputs[me.rank], algo=algo)
    return ((inputs[me.rank] - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize(("algo", "bound"), [("int8", 0.015), ("fp8", 0.05), ("int4", 0.2)])
def test_the_error_is_bounded_whatever_the_number_of_ranks(ranks, device, algo, bound):
    for size in (2, 3, 8) if device == "cpu" else (2, 3):
        assert 0 < max(ranks(size, device).run(_error, algo)) < bound


def _special_values(me):
    inputs = normal(me.size, 1000)
    inputs[0, [1, 2, 3, 999]] = torch.tensor([math.inf, -math.inf, math.nan, math.inf])
    inputs[-1, 999] = -math.inf
    for algo in TOPS:
        tensor = inputs[me.rank].to(me.device, copy=True)
        rsccl.Communicator.of().all_reduce(tensor, algo=algo)
        torch.testing.assert_close(tensor.cpu(), inputs.sum(0), rtol=0, atol=1.5, equal_nan=True)


@sizes
def test_inf_and_nan_arrive_and_spare_their_neighbours(ranks, device, size):
    ranks(size, device).run(_special_values)


def _queued_among_exact_calls(me):
    comm, inputs = rsccl.Communicator.of(), normal(me.size, 3000).mul(8).round()
    algos = ["int8", "auto", "int4", "fp8", "auto", "int8"]
    tensors = [inputs[me.rank].to(me.device, copy=True) for _ in algos]
    calls = list(zip(tensors, algos, strict=True))
    for work in [comm.all_reduce(tensor, algo=algo, async_op=True) for tensor, algo in calls]:
        work.wait()
    for tensor, algo in calls:
        check(tensor, inputs.sum(0) if algo == "auto" else all_reduced(inputs, algo), algo)


def test_async_calls_keep_their_order(ranks, device):
    ranks(3, device).run(_queued_among_exact_calls)


def _replay(me):
    comm, tensor = rsccl.Communicator.of(), torch.zeros(5003, device="cuda")
    comm.all_reduce(tensor, algo="int8")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        comm.all_reduce(tensor, algo="int8")
    for seed in range(3):
        inputs = normal(me.size, len(tensor), seed=seed)
        tensor.copy_(inputs[me.rank])
        graph.replay()
        check(tensor, all_reduced(inputs, "int8"), seed)


@pytest.mark.gpu
@sizes
def test_a_graph_replays_it(ranks, size):
    ranks(size, "cuda").run(_replay)


def _refused(me):
    comm = rsccl.Communicator.of()
    with pytest.raises(RuntimeError, match="float32, float16 and bfloat16"):
        comm.all_reduce(me.tensor([1]), algo="int8")
    with pytest.raises(RuntimeError, match="SUM and AVG"):
        comm.all_reduce(me.tensor([1.0]), dist.ReduceOp.MAX, algo="fp8")


def test_what_cannot_be_quantized_is_refused(ranks, device):
    ranks(2, device).run(_refused)


def _fails(me, algos, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        rsccl.Communicator.of().all_reduce(torch.ones(1000), algo=algos[me.rank])


@pytest.mark.parametrize("other", ["fp8", "auto"])
def test_ranks_that_ask_for_different_algorithms_are_told(launch, other):
    launch(2).run(_fails, ["int8", other], r"rank 0 called all_reduce\(1000 x float32, SUM, int8\)")


def test_a_rank_that_does_not_call_is_named(launch):
    ranks = launch(2)
    ranks.run(set_timeout, 1)
    ranks.run(_fails, ["int8"], "rank 1", on=[0])
