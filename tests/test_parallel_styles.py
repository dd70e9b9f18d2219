"""Each way to train in parallel gives the losses that it gives on gloo or nccl.

A style returns a list of losses, or of other numbers that must agree.
"""

import functools

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import parallel
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

from harness.checks import counting

WIDTH = 16
STEPS = 4


def _model(me, seed=0):
    torch.manual_seed(seed)
    blocks = [
        nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH))
        for _ in range(2)
    ]
    return nn.Sequential(*blocks).to(me.device)


def _batches(me, shard=None, steps=STEPS):
    generator = torch.Generator().manual_seed(me.rank if shard is None else shard)
    inputs = torch.randn(steps, 8, WIDTH, generator=generator).to(me.device)
    return [(x, x.roll(1, 1) + 1) for x in inputs]


def _optimizer(model):
    # Unlike Adam, it would notice gradients that are wrong by a constant factor.
    return torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5)


def _train(model, batches, optimizer=None):
    optimizer = optimizer or _optimizer(model)
    losses = []
    for x, y in batches:
        optimizer.zero_grad()
        loss = mse_loss(model(x).float(), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def _mesh(me, **sizes):
    shape, names = tuple(sizes.values()), tuple(sizes)
    return me.cached(names, lambda: init_device_mesh(me.device.type, shape, mesh_dim_names=names))


def _shard(model, mesh, **how):
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **how)
    return model


def _split_layers(model, mesh):
    for block in model:
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(block, mesh, plan)
    return model


def ddp_with_buffers(me):
    model = _model(me, seed=me.rank).append(nn.BatchNorm1d(WIDTH, device=me.device))
    losses = _train(DistributedDataParallel(model, bucket_cap_mb=0.001), _batches(me))
    return losses + model[-1].running_var.tolist()


def ddp_with_unused_parameters(me):
    model = _model(me)
    model[0][0].unused = nn.Parameter(me.tensor([1.0]))
    return _train(DistributedDataParallel(model, find_unused_parameters=True), _batches(me))


def ddp_with_sparse_gradients(me):
    model = _model(me).insert(0, nn.Embedding(20, WIDTH, sparse=True, device=me.device))
    batches = [((x[:, 0].abs() * 8).long() % 20, y) for x, y in _batches(me)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    # nccl has no sparse all_reduce.
    group = me.group("gloo") if me.backend == "nccl" else None
    return _train(DistributedDataParallel(model, process_group=group), batches, optimizer)


def ddp_with_a_compression_hook(me):
    model = DistributedDataParallel(_model(me))
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return _train(model, _batches(me))


def ddp_with_the_power_sgd_hook(me):
    model = DistributedDataParallel(_model(me))
    state = powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return _train(model, _batches(me))


def ddp_with_uneven_inputs(me):
    model = DistributedDataParallel(_model(me))
    with model.join():
        losses = _train(model, _batches(me, steps=2 + 2 * me.rank))
    return losses + model.module[0][0].bias.tolist()


def ddp_with_a_sharded_optimizer(me):
    model = DistributedDataParallel(_model(me))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.3)
    return _train(model, _batches(me), optimizer)


def ddp_with_synchronized_batch_norm(me):
    model = _model(me).append(nn.SyncBatchNorm(WIDTH, device=me.device))
    return _train(DistributedDataParallel(model), _batches(me))


def fsdp1(me):
    policy = ModuleWrapPolicy([nn.Linear])
    model = FullyShardedDataParallel(_model(me), auto_wrap_policy=policy, device_id=me.device)
    optimizer = _optimizer(model)
    losses = _train(model, _batches(me), optimizer)
    state = FullyShardedDataParallel.optim_state_dict(model, optimizer)["state"]
    return losses + state["0.0.bias"]["momentum_buffer"].tolist()


def fsdp2(me):
    return _train(_shard(_model(me), _mesh(me, world=me.size)), _batches(me))


def fsdp2_in_mixed_precision(me):
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    return _train(_shard(_model(me), _mesh(me, world=me.size), mp_policy=policy), _batches(me))


def fsdp2_with_its_own_divisor(me):
    model = _shard(_model(me), _mesh(me, world=me.size))
    for block in model:
        block.set_gradient_divide_factor(8)
        # gloo has no PREMUL_SUM.
        block.set_force_sum_reduction_for_comms(me.backend == "gloo")
    return _train(model, _batches(me))


def tensor_parallel(me):
    return _train(_split_layers(_model(me), _mesh(me, world=me.size)), _batches(me, shard=0))


def pipeline_1f1b(me):
    block = _model(me)[me.rank]
    stage = PipelineStage(block, me.rank, me.size, me.device)
    schedule, optimizer = Schedule1F1B(stage, 4, loss_fn=mse_loss), _optimizer(block)
    losses = []
    for x, y in _batches(me, shard=0):
        optimizer.zero_grad()
        of_step = []
        if stage.is_first:
            schedule.step(x)
        else:
            schedule.step(target=y, losses=of_step)
        optimizer.step()
        losses += [loss.item() for loss in of_step]
    return losses + block[0].bias.tolist()


def fsdp2_over_tensor_parallel(me):
    mesh = _mesh(me, data=2, tensor=2)
    model = _shard(_split_layers(_model(me), mesh["tensor"]), mesh["data"])
    return _train(model, _batches(me, shard=mesh["data"].get_local_rank()))


def hybrid_sharding(me):
    return _train(_shard(_model(me), _mesh(me, data=2, tensor=2)), _batches(me))


def compiled_tensor_parallel(me):
    """Inductor generates the code that launches these collectives and waits for them."""
    model = _split_layers(_model(me)[:1], _mesh(me, world=me.size))
    with torch._inductor.config.patch(compile_threads=1):
        return _train(torch.compile(model, fullgraph=True), _batches(me, shard=0))


def compiled_ddp(me):
    model = DistributedDataParallel(_model(me))
    return _train(torch.compile(model, backend="aot_eager"), _batches(me))


def captured_ddp_step(me):
    batches = _batches(me, steps=11 + STEPS)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        model = DistributedDataParallel(_model(me))
        optimizer = _optimizer(model)
        # DDP times its first ten steps with events, which cannot be captured.
        losses = _train(model, batches[:11], optimizer)
    torch.cuda.synchronize()
    x, y = (tensor.clone() for tensor in batches[0])
    graph = torch.cuda.CUDAGraph()
    optimizer.zero_grad()
    with torch.cuda.graph(graph, stream=side):
        loss = mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
    for batch in batches[11:]:
        x.copy_(batch[0])
        y.copy_(batch[1])
        graph.replay()
        losses.append(loss.item())
    graph.reset()
    return losses


def checkpoint_saved_in_the_background_and_resharded(me, folder):
    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    mesh, batches = _mesh(me, world=me.size), _batches(me, shard=0)
    model = _shard(_model(me), mesh)
    optimizer = _optimizer(model)
    losses = _train(model, batches[:2], optimizer)
    # The save's thread needs a group of its own, which serves the CPU.
    group = me.group("gloo" if me.backend == "nccl" else me.backend)
    save = functools.partial(checkpoint.async_save, checkpoint_id=folder, process_group=group)
    saving = save(state_of(model, optimizer))
    uninterrupted = _train(model, batches[2:], optimizer)
    saving.result()

    model = _split_layers(_model(me, seed=1), mesh)
    optimizer = _optimizer(model)
    state = state_of(model, optimizer)
    checkpoint.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    resumed = _train(model, batches[2:], optimizer)
    torch.testing.assert_close(resumed, uninterrupted, rtol=1e-4, atol=0)
    return losses + resumed


def _run(me, style, *args):
    torch._dynamo.reset()
    with counting() as counts:
        return style(me, *args), counts


def _compare(ranks, device, size, style, folder=None, ours=None):
    numbers = []
    for backend in ("nccl" if device == "cuda" else "gloo", "rsccl"):
        arguments = [folder / backend] if folder else []
        chosen = ours(size) if ours and backend == "rsccl" else ranks(size, device, backend)
        results = chosen.run(_run, style, *arguments, timeout=300)
        assert all(bool(counts) == (backend == "rsccl") for _, counts in results)
        numbers.append([number for of_rank, _ in results for number in of_rank])
    expected, actual = numbers
    assert len(set(expected)) >= STEPS
    assert actual == pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(
    "style",
    [
        ddp_with_buffers,
        ddp_with_unused_parameters,
        ddp_with_sparse_gradients,
        ddp_with_a_compression_hook,
        ddp_with_the_power_sgd_hook,
        ddp_with_uneven_inputs,
        ddp_with_a_sharded_optimizer,
        fsdp1,
        fsdp2,
        fsdp2_in_mixed_precision,
        fsdp2_with_its_own_divisor,
        tensor_parallel,
        pipeline_1f1b,
        compiled_ddp,
        compiled_tensor_parallel,
    ],
)
def test_on_two_ranks(ranks, device, style):
    _compare(ranks, device, 2, style)


@pytest.mark.gpu
@pytest.mark.parametrize("style", [ddp_with_synchronized_batch_norm, captured_ddp_step])
def test_on_two_gpu_ranks(ranks, style):
    _compare(ranks, "cuda", 2, style)


def test_a_checkpoint(ranks, device, tmp_path):
    _compare(ranks, device, 2, checkpoint_saved_in_the_background_and_resharded, tmp_path)


def _on_a_two_by_two_mesh(me):
    return fsdp2_over_tensor_parallel(me) + hybrid_sharding(me)


def test_on_a_two_by_two_mesh(ranks, device):
    _compare(ranks, device, 4, _on_a_two_by_two_mesh)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "style"),
    [
        (2, captured_ddp_step),
        (2, pipeline_1f1b),
        (4, ddp_with_buffers),
        (4, fsdp2),
        (4, tensor_parallel),
        (4, _on_a_two_by_two_mesh),
    ],
)
def test_on_a_shared_gpu(ranks, shared_gpu, size, style):
    _compare(ranks, "cuda", size, style, ours=shared_gpu)
