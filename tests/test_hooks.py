"""rsccl.hooks, beside the gradients that exact communication gives."""

import copy
import math
import runpy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from harness.commands import ROOT
from rsccl import hooks

LENGTHS = [700, 33, 1500, 260]


class Given(nn.Module):
    """A model whose gradients are its input."""

    def __init__(self, dtype):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(length, dtype=dtype) for length in LENGTHS)

    def forward(self, gradients):
        pairs = zip(self.weights, gradients.split(LENGTHS), strict=True)
        return sum((weight * gradient).sum() for weight, gradient in pairs)


def _hooked(me, algo, dtype=torch.float32, group=None, **how):
    """A function from all ranks' gradients to DDP's average of them. DDP starts with one bucket
    and then makes several, in the opposite order."""
    module = Given(dtype).to(me.device)
    model = DistributedDataParallel(module, process_group=group, bucket_cap_mb=0.002)
    hooks.quantize_ddp(model, algo, **how)

    def average(gradients):
        model.zero_grad()
        model(gradients[me.rank].to(me.device, dtype)).backward()
        return torch.cat([weight.grad for weight in module.weights]).cpu().double()

    return average


def _gradients(me):
    return torch.randn(me.size, sum(LENGTHS), generator=torch.Generator().manual_seed(0))


def _error(actual, exact):
    return ((actual - exact).norm() / exact.norm()).item()


def _errors_of_the_running_mean(me, algo, dtype, error_feedback):
    average, gradients = _hooked(me, algo, dtype, error_feedback=error_feedback), _gradients(me)
    results = torch.stack([average(gradients) for _ in range(20)])
    exact = gradients.to(dtype).double().mean(0)
    return [_error(results[:steps].mean(0), exact) for steps in (1, 2, 20)]


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(
    ("algo", "dtype"),
    [("int8", torch.float32), ("fp8", torch.float16), ("int4", torch.bfloat16)],
    ids=str,
)
def test_feedback_loses_no_more_than_the_last_steps_rounding(ranks, device, size, algo, dtype):
    errors = ranks(size, device).run(_errors_of_the_running_mean, algo, dtype, True)
    assert errors == [errors[0]] * size
    first, second, last = errors[0]
    # Had the regrouping of the buckets dropped the first step's loss, this would be 0.71.
    assert second < first * 0.6
    assert 0 < last < first / 15


def test_without_feedback_the_same_error_recurs(ranks, device):
    group = ranks(2, device)
    first, _, last = group.run(_errors_of_the_running_mean, "int8", torch.float32, False)[0]
    assert 0.8 * first < last < 1.2 * first < 0.015


def _overflow(me):
    average, gradients = _hooked(me, "int8"), _gradients(me)
    for bad in (math.inf, math.nan, -math.inf):
        exploded = gradients * 1e30
        exploded[-1, 5] = bad
        result = average(exploded)
        assert str(result[5].item()) == str(bad), f"{bad} became {result[5]}"
        error = _error(average(gradients), gradients.mean(0))
        assert error < 0.015, f"the step after {bad} is off by {error}"


@pytest.mark.parametrize("size", [2, 3])
def test_an_overflow_shows_in_its_step_and_leaves_nothing_behind(ranks, device, size):
    ranks(size, device).run(_overflow)


def _on_torchs_backend(me):
    average = _hooked(me, "int8", group=me.group(me.reference))
    return _error(average(_gradients(me)), _gradients(me).mean(0))


def test_the_group_may_be_of_another_backend(ranks, device):
    assert all(0.001 < error < 0.015 for error in ranks(2, device).run(_on_torchs_backend))


def _exact_kinds(me):
    exact = _gradients(me).double().mean(0)
    torch.testing.assert_close(_hooked(me, "int4", torch.float64)(_gradients(me)), exact)
    model = DistributedDataParallel(nn.Embedding(3, 1, sparse=True))
    hooks.quantize_ddp(model, "int4")
    model(torch.tensor([0, me.rank + 1])).sum().backward()
    return model.module.weight.grad.to_dense().flatten().tolist()


def test_float64_and_sparse_gradients_stay_exact(ranks):
    assert ranks(2).run(_exact_kinds) == [[1, 0.5, 0.5]] * 2


def _uneven_inputs(me):
    model = DistributedDataParallel(Given(torch.float32), bucket_cap_mb=0.002)
    hooks.quantize_ddp(model)
    with model.join():
        for _ in range(2 + 2 * me.rank):
            model.zero_grad()
            model(torch.ones(sum(LENGTHS))).backward()
    return model.module.weights[0].grad.mean().item()


def test_a_rank_may_run_out_of_input(ranks):
    assert ranks(2).run(_uneven_inputs) == pytest.approx([1, 0.5])


def _fsdp_error(me, divide_factor):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(40, 75), nn.Tanh(), nn.Linear(75, 9)).to(me.device)
    model, inputs = copy.deepcopy(plain), torch.randn(me.size, 16, 40).to(me.device)
    mesh = DeviceMesh.from_group(dist.group.WORLD, me.device.type)
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
        if divide_factor:
            module.set_gradient_divide_factor(divide_factor)
    hooks.quantize_fsdp(model, "int8")
    model(inputs[me.rank]).square().sum().backward()
    (plain(inputs).square().sum() / (divide_factor or me.size)).backward()
    pairs = zip(model.parameters(), plain.parameters(), strict=True)
    return [_error(ours.grad.full_tensor(), exact.grad) for ours, exact in pairs]


@pytest.mark.parametrize("divide_factor", [None, 5.0])
def test_fsdp_quantizes_every_sharded_module(ranks, device, divide_factor):
    for errors in ranks(2, device).run(_fsdp_error, divide_factor):
        assert all(0.0005 < error < 0.03 for error in errors), errors


def test_bad_arguments_are_explained():
    model = nn.Linear(1, 1)
    with pytest.raises(ValueError, match="use fp8, int8, int4"):
        hooks.quantize_ddp(model, "auto")
    with pytest.raises(TypeError, match="not a Linear"):
        hooks.quantize_ddp(model)
    with pytest.raises(ValueError, match="call fully_shard first"):
        hooks.quantize_fsdp(model)


def _final_loss(me, *arguments):
    main = runpy.run_path(str(ROOT / "examples" / "train_ddp.py"))["main"]
    losses = main([f"--device={me.device.type}", "--steps=100", "--batch=8", *arguments])
    return sum(losses[-10:]) / 10


def test_the_example_ends_within_a_percent_of_the_exact_loss(ranks, device):
    exact = ranks(2, device, None).run(_final_loss)[0]
    quantized = ranks(2, device, None).run(_final_loss, "--quantize=int8")[0]
    assert quantized != exact
    assert quantized == pytest.approx(exact, rel=0.01)
