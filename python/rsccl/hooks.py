"""Quantized gradient communication for DistributedDataParallel and FSDP2.

The model's group may be of any backend. All its ranks make these calls together.
"""

# Annotations are not postponed here, because DDP compares a hook's with the types themselves.
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from rsccl._calls import algorithm_code
from rsccl._communicator import Communicator, Reduction

__all__ = ["quantize_ddp", "quantize_fsdp"]

_LEVELS = ("fp8", "int8", "int4")
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def quantize_ddp(
    model: DistributedDataParallel, algo: str = "int8", *, error_feedback: bool = True
) -> None:
    """Averages the gradients of `model` with `algo`: "fp8", "int8" or "int4".

    With `error_feedback`, what rounding loses in one step is sent in the next. That takes as much
    memory again as the gradients. Sparse and float64 gradients stay exact.
    """
    _check_level(algo)
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(f"rsccl: expected a DistributedDataParallel, not a {type(model).__name__}")
    feedback = _Feedback() if error_feedback else None
    model.register_comm_hook(_State(Communicator.of(model.process_group), algo, feedback), _average)


def quantize_fsdp(model: torch.nn.Module, algo: str = "int8") -> None:
    """Reduce-scatters gradients with `algo` in every part of `model` that `fully_shard` has had."""
    _check_level(algo)
    sharded = [module for module in model.modules() if isinstance(module, FSDPModule)]
    if not sharded:
        raise ValueError("rsccl: the model has no FSDP2 module; call fully_shard first")
    reduce_scatter: Any = _ReduceScatter(algo)
    for module in sharded:
        module.set_custom_reduce_scatter(reduce_scatter)


def _check_level(algo: str) -> None:
    if algo not in _LEVELS:
        raise ValueError(f"rsccl: {algo!r} is no quantized algorithm; use {', '.join(_LEVELS)}")


class _Carry(NamedTuple):
    """What one bucket takes from step to step."""

    parameters: list[int]
    loss: torch.Tensor
    checksum: torch.Tensor
    """The sum of the last result. All ranks have the same, and it shows an infinity or a NaN."""


class _Feedback:
    """What this rank's rounding has lost. Nothing here makes the host wait for the GPU."""

    def __init__(self) -> None:
        self._carries: dict[int, _Carry] = {}
        # Views of the carries, by parameter, since DDP regroups its buckets after the first step.
        self._losses: dict[int, torch.Tensor] = {}
        self._last_index = 0
        self._was_finite: torch.Tensor | bool = True

    def carry_into(self, bucket: dist.GradBucket) -> _Carry:
        index = bucket.index()
        if self._carries and index <= self._last_index:
            checksums = [carry.checksum for carry in self._carries.values()]
            self._was_finite = torch.stack(checksums).isfinite().all()
        self._last_index = index
        carry = self._carries.get(index)
        if carry is None or carry.parameters != list(map(id, bucket.parameters())):
            carry = self._carries[index] = self._regroup(bucket)
        if bucket.is_last():
            self._carries = {at: kept for at, kept in self._carries.items() if at <= index}
        # A step that overflowed is skipped, and even its finite values may be huge.
        carry.loss.mul_(self._was_finite)
        return carry

    def _regroup(self, bucket: dist.GradBucket) -> _Carry:
        loss, parameters = torch.zeros_like(bucket.buffer()), bucket.parameters()
        lengths = [each.numel() * (2 if each.is_complex() else 1) for each in parameters]
        for parameter, view in zip(parameters, loss.split(lengths), strict=True):
            if id(parameter) in self._losses:
                view.copy_(self._losses[id(parameter)])
            self._losses[id(parameter)] = view
        return _Carry(list(map(id, parameters)), loss, loss.new_zeros((), dtype=torch.float32))


class _State(NamedTuple):
    comm: Communicator
    algo: str
    feedback: _Feedback | None


def _average(state: _State, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    comm, algo, feedback = state
    gradients, carry = bucket.buffer(), None
    work: Any
    if gradients.is_sparse or gradients.dtype not in _DTYPES:
        work = comm.all_reduce(gradients.div_(comm.size), async_op=True)
    elif feedback is None:
        work = comm.all_reduce(gradients, dist.ReduceOp.AVG, algo=algo, async_op=True)
    else:
        carry = feedback.carry_into(bucket)
        carry.loss.add_(gradients, alpha=1 / comm.size)
        work = comm._backend._all_reduce_keeping_loss(carry.loss, gradients, algorithm_code(algo))

    def finish(future: torch.futures.Future[list[torch.Tensor]]) -> torch.Tensor:
        result = future.value()[0]
        if carry is not None:
            carry.checksum.copy_(result.sum(dtype=torch.float32))
        return result

    averaged: torch.futures.Future[torch.Tensor] = work.get_future().then(finish)
    return averaged


class _ReduceScatter:
    """FSDP2's `ReduceScatter` interface, which torch does not export."""

    def __init__(self, algo: str) -> None:
        self._algo = algo

    def allocate(
        self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        return torch.empty(tuple(size), dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        op: Reduction,
        async_op: bool = False,
    ) -> dist.Work | None:
        algo = self._algo if input_tensor.dtype in _DTYPES else "auto"
        if op == dist.ReduceOp.PREMUL_SUM:
            # From `set_gradient_divide_factor`. The input is FSDP's own copy of the gradients.
            state: Any = op.__getstate__()
            input_tensor.mul_(state[1])
            op = dist.ReduceOp.SUM
        comm = Communicator.of(group)
        return comm.reduce_scatter(output_tensor, input_tensor, op, algo=algo, async_op=async_op)
