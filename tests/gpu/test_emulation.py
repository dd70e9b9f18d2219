"""The reductions that NCCL lacks, beside torch's own arithmetic."""

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.gpu


def _every_pair_of_float8(me, dtype, name):
    codes = torch.arange(256, dtype=torch.uint8)
    inputs = [side.flatten().view(dtype) for side in torch.meshgrid(codes, codes, indexing="ij")]
    a, b = (side.float() for side in inputs)
    op, exact = {
        "SUM": (dist.ReduceOp.SUM, a + b),
        "AVG": (dist.ReduceOp.AVG, (a + b) / 2),
        "PRODUCT": (dist.ReduceOp.PRODUCT, a * b),
        "MAX": (dist.ReduceOp.MAX, torch.maximum(a, b)),
        "PREMUL_SUM": (dist._make_nccl_premul_sum([0.5, 3.0][me.rank]), a * 0.5 + b * 3),
    }[name]
    tensor = inputs[me.rank].cuda()
    dist.all_reduce(tensor, op)
    expected = exact.to(dtype).float()
    if dtype == torch.float8_e4m3fn:
        # Newer releases of torch saturate here. rsccl lets an overflow show, on every torch.
        expected[exact.abs() > 464] = torch.nan
    torch.testing.assert_close(tensor.cpu().float(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        *[
            (dtype, name)
            for dtype in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
            for name in ("SUM", "AVG", "PRODUCT", "MAX", "PREMUL_SUM")
        ],
        (torch.float8_e4m3fn, "PREMUL_SUM"),
        (torch.float8_e5m2, "PREMUL_SUM"),
    ],
    ids=str,
)
def test_float8_rounds_as_torch_does(ranks, dtype, name):
    ranks(2, "cuda").run(_every_pair_of_float8, dtype, name)


def _larger_than_the_scratch_space(me):
    count = 10_000_001
    inputs = [torch.arange(count, device="cuda", dtype=torch.int32) * odd for odd in (3, 5)]
    tensor = inputs[me.rank].clone()
    dist.all_reduce(tensor, dist.ReduceOp.BXOR, async_op=True).wait()
    return torch.equal(tensor, inputs[0] ^ inputs[1])


def test_a_large_tensor_is_reduced_in_pieces(ranks):
    assert ranks(2, "cuda").run(_larger_than_the_scratch_space) == [True, True]


def _from_registered_memory(me):
    count, backend = 5_000_001, dist.group.WORLD._get_backend(me.device)
    inputs = [torch.arange(count, device="cuda", dtype=torch.int32) * odd for odd in (3, 5)]
    tensor = backend.allocate_tensor(count, dtype=torch.int32, device=me.device)
    dist.all_reduce(tensor.copy_(inputs[me.rank]), dist.ReduceOp.BXOR)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor, dist.ReduceOp.BXOR)
    is_right = torch.equal(tensor, inputs[0] ^ inputs[1])
    tensor.copy_(inputs[me.rank])
    graph.replay()
    return is_right, torch.equal(tensor, inputs[0] ^ inputs[1])


def test_a_registered_tensor_is_reduced_through_nccls_peer_memory(nccl_within_hosts):
    assert nccl_within_hosts((0, 0)).run(_from_registered_memory) == [(True, True)] * 2


def _scaled_alone(me):
    # NCCL's own kernel leaves the last element of this length unwritten.
    source = torch.arange(4097.0, device="cuda")
    for op, factor in [(dist.ReduceOp.AVG, 1), (dist._make_nccl_premul_sum(2.0), 2)]:
        output = torch.zeros_like(source)
        dist.reduce_scatter_tensor(output, source, op)
        assert torch.equal(output, source * factor), op


def test_one_rank_scales_every_element(ranks):
    ranks(1, "cuda").run(_scaled_alone)
