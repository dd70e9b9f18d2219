"""NVSHMEM's symmetric heap as torch tensors, on the host library that torch's CUDA wheels bring.

Calls that take a tensor run in order on the current stream. A mistake that would make NVSHMEM end
the process raises instead.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from rsccl._communicator import Communicator
from rsccl._extension import native

__all__ = [
    "all_to_all",
    "barrier",
    "barrier_on_stream",
    "empty",
    "finalize",
    "free",
    "get",
    "init",
    "init_from_group",
    "is_initialized",
    "my_pe",
    "n_pes",
    "put",
    "signal",
    "unique_id",
    "version",
    "wait_signal",
]

# The calls for which the PEs first make sure that they agree.
_MEETINGS = ("init", "empty", "free", "barrier", "finalize")


@dataclasses.dataclass
class _Allocation:
    number: int
    storage: torch.UntypedStorage


@dataclasses.dataclass
class _Pe:
    heap: native.Heap
    comm: Communicator
    device: torch.device
    allocations: dict[int, _Allocation] = dataclasses.field(default_factory=dict)
    numbers: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    @property
    def stream(self) -> int:
        return int(torch.cuda.current_stream(self.device).cuda_stream)

    def span(self, tensor: torch.Tensor) -> tuple[int, int]:
        if tensor.device != self.device:
            raise ValueError(f"rsccl: this PE is on {self.device}, not {tensor.device}")
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            raise ValueError("rsccl: NVSHMEM takes only contiguous tensors")
        return tensor.data_ptr(), tensor.nbytes

    def spans(self, one: torch.Tensor, other: torch.Tensor) -> Iterator[tuple[int, int]]:
        if one.dtype != other.dtype:
            raise ValueError(f"rsccl: the tensors mix {one.dtype} and {other.dtype}")
        return map(self.span, (one, other))

    def flag(self, tensor: torch.Tensor) -> int:
        if tensor.numel() != 1 or tensor.dtype not in (torch.int64, torch.uint64):
            raise ValueError("rsccl: a flag is one int64 or uint64 element")
        return self.span(tensor)[0]


_pe: _Pe | None = None


def _running() -> _Pe:
    if _pe is None:
        raise RuntimeError("rsccl: NVSHMEM is not running; call rsccl.nvshmem.init first")
    return _pe


def _meet(comm: Communicator, call: str, value: int = 0) -> list[int]:
    """Each PE's `value`, once all have come to `call`. NVSHMEM itself would wait for ever."""
    said = torch.empty(comm.size, 2, dtype=torch.int64, device="cpu")
    comm.all_gather(said, torch.tensor([_MEETINGS.index(call), value], device="cpu"))
    calls, values = said.T.tolist()
    for pe, other in enumerate(calls):
        if _MEETINGS[other] != call:
            raise ValueError(f"rsccl: PE {comm.rank} called {call}, but PE {pe} {_MEETINGS[other]}")
    return list(values)


def version() -> tuple[int, int, int]:
    """That of the library. It raises if there is none."""
    return native.nvshmem_version()


def unique_id() -> bytes:
    """A new id for :func:`init`, good while this process lives."""
    return Communicator.unique_id()


def init(
    id: bytes, pe: int, n_pes: int, *, timeout: timedelta = dist.constants.default_pg_timeout
) -> None:
    """Collective. Starts NVSHMEM on the current device, with the other PEs that were given `id`."""
    _check_startable()
    _start(Communicator.from_unique_id(id, pe, n_pes, timeout=timeout))


def init_from_group(group: dist.ProcessGroup | None = None) -> None:
    """Collective. :func:`init` with a PE for each rank of `group`, which may be of any backend."""
    _check_startable()
    comm = Communicator.of(group)
    _start(cast(Communicator, comm.subgroup(range(comm.size))))


def _check_startable() -> None:
    if _pe is not None:
        raise RuntimeError("rsccl: NVSHMEM is running already")
    version()
    if not torch.cuda.is_available():
        raise RuntimeError("rsccl: NVSHMEM needs a GPU")


def _start(comm: Communicator) -> None:
    global _pe
    try:
        device = torch.cuda.current_device()
        heap = native.Heap(comm._share_id(native.nvshmem_unique_id), comm.rank, comm.size, device)
        _meet(comm, "init")
    except BaseException:
        comm.close()
        raise
    _pe = _Pe(heap, comm, torch.device("cuda", device))


def is_initialized() -> bool:
    return _pe is not None


def my_pe() -> int:
    return _running().comm.rank


def n_pes() -> int:
    return _running().comm.size


def empty(shape: int | Sequence[int], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Collective, with one size on all PEs. The memory stays until :func:`free`."""
    pe, shape = _running(), [shape] if isinstance(shape, int) else list(shape)
    size = math.prod(shape) * dtype.itemsize if min(shape, default=0) >= 0 else -1
    sizes = _meet(pe.comm, "empty", size)
    if min(sizes) < 0:
        raise ValueError(f"rsccl: PE {sizes.index(-1)} asked for a negative size")
    if len(set(sizes)) > 1:
        raise ValueError(f"rsccl: all PEs must allocate alike, but they asked for {sizes} bytes")
    fits = size < torch.cuda.get_device_properties(pe.device).total_memory
    addr = pe.heap.allocate(size) if all(_meet(pe.comm, "empty", fits)) else None
    if not all(_meet(pe.comm, "empty", addr is not None)) or addr is None:
        raise torch.OutOfMemoryError(f"rsccl: the symmetric heap has no room for {size} bytes")
    storage: Any = torch._C._construct_storage_from_data_pointer(addr, pe.device, size)
    pe.allocations[addr] = _Allocation(next(pe.numbers), storage)
    return torch.empty(0, dtype=dtype, device=pe.device).set_(storage).view(shape)


def free(tensor: torch.Tensor) -> None:
    """Collective. Waits for the GPU and frees the allocation that `tensor` views.

    Using any view of it afterwards raises.
    """
    pe = _running()
    storage = tensor.untyped_storage()._cdata
    addr = next((a for a, it in pe.allocations.items() if it.storage._cdata == storage), None)
    torch.cuda.synchronize(pe.device)
    numbers = _meet(pe.comm, "free", -1 if addr is None else pe.allocations[addr].number)
    if addr is None or -1 in numbers:
        raise ValueError(
            f"rsccl: the tensor of PE {numbers.index(-1)} was freed already, "
            "or did not come from rsccl.nvshmem.empty"
        )
    if len(set(numbers)) > 1:
        raise ValueError(f"rsccl: all PEs must free alike, but they named allocations {numbers}")
    _invalidate(pe.allocations.pop(addr))
    pe.heap.free(addr)


def _invalidate(allocation: _Allocation) -> None:
    message = "rsccl: the tensor's symmetric memory was freed"
    torch._C._set_storage_data_ptr_access_error_msg(allocation.storage._cdata, message)


def all_to_all(output: torch.Tensor, input: torch.Tensor) -> None:
    """Collective. Part `i` of each PE's `input` goes to PE `i`. Both tensors are in the heap."""
    pe = _running()
    to, source = pe.spans(output, input)
    if input.numel() % pe.comm.size:
        raise ValueError(f"rsccl: {input.numel()} elements do not divide among {pe.comm.size} PEs")
    pe.heap.all_to_all(to, source, pe.stream)


def put(destination: torch.Tensor, source: torch.Tensor, pe: int) -> None:
    """Copies `source` to what `destination`, a tensor in the heap, is on `pe`.

    `pe` may read it after a barrier or a :func:`signal`. Over a network, both are in the heap.
    """
    me = _running()
    to, origin = me.spans(destination, source)
    me.heap.put(to, origin, pe, me.stream)


def get(destination: torch.Tensor, source: torch.Tensor, pe: int) -> None:
    """Copies what `source`, a tensor in the heap, is on `pe` to `destination`."""
    me = _running()
    to, origin = me.spans(destination, source)
    me.heap.get(to, origin, pe, me.stream)


def signal(flag: torch.Tensor, value: int, pe: int, *, add: bool = False) -> None:
    """Sets `flag` on `pe` to `value`, or adds to it, once this stream's puts have arrived."""
    me = _running()
    me.heap.signal(me.flag(flag), value, add, pe, me.stream)


def wait_signal(flag: torch.Tensor, value: int) -> None:
    """Holds the current stream until this PE's `flag` is at least `value`."""
    pe = _running()
    pe.heap.wait_signal(pe.flag(flag), value, pe.stream)


def barrier_on_stream() -> None:
    """Collective. Holds the current stream until all PEs' have come and all puts have arrived."""
    pe = _running()
    pe.heap.barrier(pe.stream)


def barrier() -> None:
    """Collective. The same, and this thread waits for it."""
    pe = _running()
    _meet(pe.comm, "barrier")
    barrier_on_stream()
    torch.cuda.current_stream(pe.device).synchronize()


def finalize() -> None:
    """Collective. Frees all allocations and stops NVSHMEM, if that is running."""
    global _pe
    if _pe is None:
        return
    torch.cuda.synchronize(_pe.device)
    _meet(_pe.comm, "finalize")
    pe, _pe = _pe, None
    with pe.comm:
        for allocation in pe.allocations.values():
            _invalidate(allocation)
        pe.heap.finalize()
