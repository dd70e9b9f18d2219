"""`all_reduce_rms_norm`, beside the same steps in float64."""

import pytest
import torch
import torch.distributed as dist

import rsccl
from rsccl import _launcher

EPS = 1e-5
SHAPES = [
    (0, 8),
    (3, 0),
    (7,),
    (1, 8192),
    (2, 3, 1001),
    (64, 8192),
    (201, 1024),
    (300, 4096),
    (2, 16384),
    (2, 40_001),
]


def operands(me, shape, dtype, seed=0):
    """All ranks' inputs, this rank's residual, and the weight."""
    generator = torch.Generator().manual_seed(seed)
    inputs, residuals = torch.randn(2, me.size, *shape, generator=generator).to(me.device, dtype)
    return inputs, residuals[me.rank], torch.randn(shape[-1], generator=generator).to(inputs)


def is_right(x, residual, inputs, before, weight):
    total = sum(inputs[1:], inputs[0].float()).to(x.dtype)
    wide = residual.double()
    normed = wide / (wide.square().mean(-1, keepdim=True) + EPS).sqrt() * weight
    slack = max(torch.finfo(x.dtype).eps, 1e-6)
    is_close = torch.allclose(x.double(), normed, rtol=slack, atol=1e-6)
    return is_close and torch.equal(residual, before + total)


def _every_shape(me, link, shapes):
    group, wrong = dist.new_group(pg_options=rsccl.Options(local_transport=link)), []
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for seed, shape in enumerate(shapes):
            inputs, before, weight = operands(me, shape, dtype, seed)
            # One rank's tensor is not aligned, and its residual is not contiguous.
            x = inputs.new_empty(before.numel() + 1)[me.rank == 1 :][: before.numel()].view(shape)
            residual = torch.stack([before] * (1 + (me.rank == 1)), -1)[..., 0]
            comm = rsccl.Communicator.of(group)
            comm.all_reduce_rms_norm(x.copy_(inputs[me.rank]), residual, weight, EPS)
            if not is_right(x, residual, inputs, before, weight):
                wrong.append((dtype, shape))
    dist.destroy_process_group(group)
    return wrong


def test_on_the_cpu_it_is_separate_steps(ranks):
    assert ranks(2).run(_every_shape, "auto", SHAPES[:5]) == [[]] * 2


@pytest.mark.gpu_alone
@pytest.mark.parametrize(
    ("size", "link"), [(1, "auto"), (2, "nccl"), (2, "host"), (2, "peer"), (3, "peer"), (8, "peer")]
)
def test_any_shape_on_any_link(ranks, mps_client, size, link):
    if not mps_client and _launcher.gpu_count() < size:
        pytest.skip("kernels that wait for each other need --mps, or a GPU for each rank")
    assert ranks(size, "cuda").run(_every_shape, link, SHAPES) == [[]] * size


def _at_other_places_in_peer_memory(me):
    comm, shape = rsccl.Communicator.of(), (3, 40_000)
    group = comm.subgroup([0, 1], options=rsccl.Options(local_transport="peer"))
    inputs, before, weight = operands(me, shape, torch.float32)
    x, residual = group.empty(2, *shape)[me.rank].copy_(inputs[me.rank]), before.clone()
    group.all_reduce_rms_norm(x, residual, weight, EPS)
    outcome = is_right(x, residual, inputs, before, weight)
    del x
    group.close()
    return outcome


@pytest.mark.gpu_alone
def test_ranks_may_give_different_places_of_peer_memory(ranks):
    assert ranks(2, "cuda").run(_at_other_places_in_peer_memory) == [True] * 2


def _compiled(me, backend):
    comm = rsccl.Communicator.of()

    @torch.compile(backend=backend, fullgraph=True)
    def layer(inputs, before, weight):
        x, residual = inputs * 2, before.clone()
        comm.all_reduce_rms_norm(x, residual, weight, EPS)
        return x, residual

    inputs, before, weight = operands(me, (3, 64), torch.bfloat16)
    # Torch 2.16's Inductor would take the clone of a view from the start of its storage.
    return is_right(*layer(inputs[me.rank], before.clone(), weight), inputs * 2, before, weight)


def test_it_works_under_torch_compile(ranks, device):
    backend = "inductor" if device == "cuda" else "aot_eager"
    assert ranks(2, device).run(_compiled, backend, timeout=180) == [True] * 2


def _refusals(me):
    comm = rsccl.Communicator.of()
    inputs, residual, weight = operands(me, (2, 4), torch.float32)
    x = inputs[me.rank].clone()
    for arguments, words in [
        ((x, residual[:1], weight, EPS), "must have the same"),
        ((x, residual, weight[:3], EPS), "its last axis"),
        ((x, residual, weight.half(), EPS), "one dtype"),
        ((x.double(), residual.double(), weight.double(), EPS), "takes float32"),
        ((x, x, weight, EPS), "must not overlap"),
        ((x, residual, residual[0], EPS), "must not overlap"),
        ((x, residual, weight, float("nan")), "zero or more"),
        ((x, residual, torch.nn.Parameter(weight), EPS), "no gradient"),
    ]:
        with pytest.raises(ValueError, match=words):
            comm.all_reduce_rms_norm(*arguments)
    return torch.equal(x, inputs[me.rank])


def test_bad_operands_are_refused_and_nothing_is_written(ranks, device):
    assert ranks(2, device).run(_refusals) == [True] * 2
