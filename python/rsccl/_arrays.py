"""Views CuPy's, NumPy's and other libraries' arrays as tensors, through DLPack."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.utils.dlpack import DLDeviceType

# How `__cuda_array_interface__` and DLPack name the stream that CUDA itself calls 0.
_LEGACY_DEFAULT_STREAM = 1


def _interface(array: Any) -> dict[str, Any]:
    on_gpu: dict[str, Any] | None = getattr(array, "__cuda_array_interface__", None)
    return on_gpu or getattr(array, "__array_interface__", {})


def gpu_of(array: Any) -> int | None:
    """The device of an array that is in GPU memory and is not a tensor."""
    if isinstance(array, torch.Tensor) or not hasattr(array, "__dlpack_device__"):
        return None
    kind, index = array.__dlpack_device__()
    return int(index) if kind == DLDeviceType.kDLCUDA else None


def as_tensor(array: Any, *, written: bool) -> torch.Tensor:
    """A tensor on the memory of `array`. A CUDA one is ready on torch's current stream."""
    if isinstance(array, torch.Tensor):
        return array
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"rsccl: expected a tensor or a DLPack array, not {type(array).__name__}")
    # Torch ignores DLPack's read-only flag, and ends the process on a negative stride.
    interface = _interface(array)
    if written and interface.get("data", (0, False))[1]:
        raise ValueError("rsccl: an output array is read-only")
    if any(stride < 0 for stride in interface.get("strides") or ()):
        raise ValueError("rsccl: an array has a negative stride; pass a contiguous copy")
    return torch.from_dlpack(array)


def as_stream(stream: Any, device: int) -> torch.cuda.Stream:
    """Torch's view of one of its own streams, of CuPy's, or of a raw handle."""
    if isinstance(stream, torch.cuda.Stream):
        return stream
    handle = getattr(stream, "ptr", stream)
    if not isinstance(handle, int):
        raise TypeError(f"rsccl: expected a CUDA stream, not {type(stream).__name__}")
    if handle in (0, _LEGACY_DEFAULT_STREAM):
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(handle, device)


def own_stream(array: Any) -> torch.cuda.Stream | None:
    """For a GPU array of another library than torch, that library's current stream."""
    device = gpu_of(array)
    if device is None:
        return None
    with torch.cuda.device(device):
        handle = _interface(array).get("stream")
    return None if handle is None else as_stream(handle, device)


def on(stream: torch.cuda.Stream | None) -> contextlib.AbstractContextManager[Any]:
    """Makes `stream` current, if there is one."""
    # Even with no stream, torch's context manager would start CUDA.
    return contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)
