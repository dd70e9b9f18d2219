"""`Communicator.all_reduce_rms_norm`, and the torch operator by which compiled code calls it."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch

_library = torch.library.Library("rsccl", "FRAGMENT")
_library.define(
    "all_reduce_rms_norm(Tensor(a!) x, Tensor(b!) residual, Tensor weight, "
    "float eps, int comm) -> ()"
)

# An operator takes no objects, so it knows a communicator by its number.
_communicators: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def enrol(comm: Any) -> int:
    number = next(_numbers)
    _communicators[number] = comm
    return number


def run(
    comm: Any, x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> None:
    if torch.is_grad_enabled() and any(it.requires_grad for it in (x, residual, weight)):
        raise ValueError(
            "rsccl: all_reduce_rms_norm has no gradient; call it under torch.no_grad()"
        )
    if torch.compiler.is_compiling():
        torch.ops.rsccl.all_reduce_rms_norm(x, residual, weight, eps, comm._number)
    else:
        _eagerly(comm, x, residual, weight, eps)


def _eagerly(
    comm: Any, x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> None:
    if not comm._backend._all_reduce_rms_norm(x, residual, weight, eps):
        comm.all_reduce(x)
        wide = residual.add_(x).float()
        x.copy_(wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight)


def _operator(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float, comm: int
) -> None:
    _eagerly(_communicators[comm], x, residual, weight, eps)


_library.impl("all_reduce_rms_norm", _operator, "CompositeExplicitAutograd")
# Traced, it returns nothing and changes no shape.
torch.library.register_fake("rsccl::all_reduce_rms_norm", lambda *_: None, lib=_library)
