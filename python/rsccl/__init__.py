"""A PyTorch process-group backend in Rust, for CUDA and CPU tensors.

Installing it is enough: ``dist.init_process_group(backend="rsccl")`` needs no import.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from rsccl import _register

if TYPE_CHECKING:
    from rsccl import elastic, hooks, nccl, nvshmem
    from rsccl._across_jobs import join_group
    from rsccl._communicator import Communicator
    from rsccl._local import LocalGroup
    from rsccl._native import Options, dump_trace, operation_counts

__all__ = [
    "Communicator",
    "LocalGroup",
    "Options",
    "dump_trace",
    "elastic",
    "hooks",
    "join_group",
    "nccl",
    "nvshmem",
    "operation_counts",
]

_SUBMODULES = ("elastic", "hooks", "nccl", "nvshmem", "torchft")
_HOMES = {
    "Communicator": "rsccl._communicator",
    "LocalGroup": "rsccl._local",
    "join_group": "rsccl._across_jobs",
}


def __getattr__(name: str) -> Any:
    # This module runs in every process that imports torch, so everything loads on first use.
    if name in _SUBMODULES:
        return importlib.import_module(f"rsccl.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name in __all__:
        return getattr(importlib.import_module("rsccl._extension").native, name)
    raise AttributeError(f"module 'rsccl' has no attribute {name!r}")


def _is_status_command() -> bool:
    """`rsccl status` needs no torch, whose import would take longer than its answer."""
    words = getattr(sys, "argv", [])
    if words[1:2] != ["status"]:
        return False
    program = sys.orig_argv[-len(words)] if words[0] == "-m" else os.path.basename(words[0])
    return program == "rsccl"


# For programs that switch torch's own loading of plugins off.
if not _is_status_command():
    _register.autoload()
