"""The engine with its shim attached. What needs no group imports `rsccl._native` instead."""

from pathlib import Path

import torch

from rsccl import _native as native
from rsccl import _shim

__all__ = ["SHIM", "native"]

SHIM = _shim.find(Path(torch.__file__).parent)
_shim.load(SHIM)
