"""A PyTorch process-group backend in Rust, for CUDA and CPU tensors.

Installing it is enough: ``dist.init_process_group(backend="rsccl")`` needs no import.
"""

from typing import TYPE_CHECKING, Any

from rsccl import _register

if TYPE_CHECKING:
    from rsccl._native import Options, dump_trace, operation_counts

__all__ = ["Options", "dump_trace", "operation_counts"]


def __getattr__(name: str) -> Any:
    # This module runs in every process that imports torch, so the extension loads on first use.
    if name not in __all__:
        raise AttributeError(f"module 'rsccl' has no attribute {name!r}")
    from rsccl._extension import native

    return getattr(native, name)


# For programs that switch torch's own loading of plugins off.
_register.autoload()
