"""The methods of a backend that give NCCL memory which it can use without staging."""

import functools
from typing import Any

import torch

from rsccl import _attachments
from rsccl._extension import native


@functools.cache
def allocator() -> Any:
    return torch._C._cuda_customAllocator(*native.allocator_functions())


def register_mem_pool(backend: native.Backend, pool: Any, symm: bool = False) -> None:
    """Lets NCCL use the memory that `pool` holds now without staging. All ranks call it."""
    segments = pool.snapshot()
    if symm and len(segments) > 1:
        segments = _oldest_first(segments, native.segments_by_age(pool.id))
    for segment in segments:
        backend._register_memory(segment["device"], segment["address"], segment["total_size"], symm)


def _oldest_first(segments: list[Any], addresses: list[int] | None) -> list[Any]:
    """Each rank's n-th window is paired with the others' n-th, wherever these lie."""
    if addresses is None:
        raise RuntimeError(
            "rsccl: symm=True needs the order in which the pool grew, and this build of "
            "libc10_cuda.so has no symbols that tell it; use a wheel of torch, or a pool for each "
            "tensor"
        )
    age = {address: index for index, address in enumerate(addresses)}
    return sorted(segments, key=lambda segment: age[segment["address"]])


def deregister_mem_pool(backend: native.Backend, pool: Any) -> None:
    for segment in pool.snapshot():
        backend._deregister_memory(segment["address"])


class _GroupPool:
    """A pool that is registered with one group as it grows."""

    def __init__(self) -> None:
        self._pool = torch.cuda.MemPool(allocator())
        self._registered: list[range] = []

    def empty(self, backend: native.Backend, size: int, dtype: torch.dtype | None) -> torch.Tensor:
        with torch.cuda.use_mem_pool(self._pool):
            tensor = torch.empty(size, dtype=dtype, device="cuda")
        address = tensor.data_ptr()
        # A snapshot is too slow to take each time.
        if size and not any(address in segment for segment in self._registered):
            register_mem_pool(backend, self._pool)
            self._registered = [
                range(segment["address"], segment["address"] + segment["total_size"])
                for segment in self._pool.snapshot()
            ]
        return tensor

    def close(self) -> None:
        """Tensors that are still in use keep their memory."""
        del self._pool


def supports_tensor_alloc(backend: native.Backend, device: torch.device) -> bool:
    return torch.device(device).type == "cuda"


def allocate_tensor(
    backend: native.Backend, size: int, *, dtype: torch.dtype | None = None, device: torch.device
) -> torch.Tensor:
    """A tensor of `size` elements in registered memory. All ranks make the first call together."""
    if not supports_tensor_alloc(backend, device):
        raise ValueError(f"rsccl: allocate_tensor needs a CUDA device, not {device}")
    attached = _attachments.of_name(backend.options.group_name)
    with torch.cuda.device(device):
        key = _GroupPool, torch.cuda.current_device()
        pool: _GroupPool = attached.get(key) or attached.setdefault(key, _GroupPool())
        return pool.empty(backend, size, dtype)
