"""rsccl.LocalGroup: several GPUs that one process drives."""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rsccl import _arrays
from rsccl._communicator import SUM, Array, Reduction
from rsccl._extension import native

_TIMEOUT = timedelta(minutes=5)

_COMBINE: dict[Any, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    dist.ReduceOp.SUM: operator.add,
    dist.ReduceOp.AVG: operator.add,
    dist.ReduceOp.PRODUCT: operator.mul,
    dist.ReduceOp.MIN: torch.minimum,
    dist.ReduceOp.MAX: torch.maximum,
    dist.ReduceOp.BAND: operator.and_,
    dist.ReduceOp.BOR: operator.or_,
    dist.ReduceOp.BXOR: operator.xor,
}


class Transfer(NamedTuple):
    """An array that may still be on its way."""

    array: Array
    ready: Any
    """The event after which it is there, or None if it is there for the current stream."""

    def wait(self) -> Array:
        """Holds the current stream, not the thread, until the array is there. Returns the array."""
        if self.ready is not None:
            stream = _current_stream(self.array)
            _wait(stream, self.ready)
            if isinstance(self.array, torch.Tensor):
                self.array.record_stream(stream)
        return self.array


class LocalGroup:
    """One NCCL communicator for each of `devices`, or plain copies where there is no NCCL.

    It takes tensors and CuPy arrays. No call waits for a GPU, or changes the current device or
    stream.
    """

    def __init__(self, devices: Sequence[int | str | torch.device]) -> None:
        self.devices: tuple[torch.device, ...] = tuple(map(_as_device, devices))
        if not self.devices or len(set(self.devices)) < len(self.devices):
            raise ValueError(f"rsccl: a LocalGroup needs distinct devices, not {list(devices)}")
        indices = [device.index for device in self.devices]
        self._clique = native.Clique(indices, _TIMEOUT) if _has_nccl() else None
        self._streams = {device: torch.cuda.Stream(device) for device in self.devices}
        self._keepers = ThreadPoolExecutor(len(indices), "rsccl-keeper")
        self.closed = False

    def transfer(
        self,
        array: Array,
        device: int | str | torch.device,
        *,
        ready: Any = None,
        source_stream: Any = None,
        target_stream: Any = None,
    ) -> Transfer:
        """Starts to copy `array` to `device`, as an array of the same library.

        The copy follows the event `ready`, or else the array's current stream. It runs on the two
        given streams, by default the group's own. An array on `device` already is not copied.
        """
        source, target = _device_of(array), _as_device(device)
        for place in (source, target):
            self._member(place)
        if source == target:
            return Transfer(array, ready)
        sender, receiver = (
            self._streams[place] if given is None else _arrays.as_stream(given, place.index)
            for place, given in ((source, source_stream), (target, target_stream))
        )
        if (sender.device, receiver.device) != (source, target):
            raise ValueError(
                f"rsccl: the streams of a transfer from {source} to {target} "
                f"are on {sender.device} and {receiver.device}"
            )
        return self._copy(array, ready, sender, receiver)

    def _copy(
        self, array: Array, ready: Any, sender: torch.cuda.Stream, receiver: torch.cuda.Stream
    ) -> Transfer:
        producer = _current_stream(array)
        with torch.cuda.stream(producer):
            source = _arrays.as_tensor(array, written=False).detach()
        _wait(sender, producer.record_event() if ready is None else ready)
        result, target = _allocate_like(array, receiver)
        with torch.cuda.stream(receiver), torch.cuda.stream(sender):
            packed = _packed(source)
            if self._clique is None:
                target.copy_(packed, non_blocking=True)
            else:
                ends = self._port(packed, sender), self._port(target, receiver)
                self._clique.transfer(*ends, packed.nbytes)
            # With both streams on one device, a plain copy runs on the sender.
            arrived = (sender if sender.device == receiver.device else receiver).record_event()
        self._keep(source, sender)
        if result is not target:
            self._keep(target, receiver)
        return Transfer(result, arrived)

    def all_reduce(self, arrays: Sequence[Array], op: Reduction = SUM) -> None:
        """Reduces in place, on the current streams. `arrays` has one array for each device."""
        kind = getattr(op, "op", op)
        if kind not in _COMBINE:
            raise ValueError(f"rsccl: a LocalGroup cannot reduce with {kind}")
        with self._collective(arrays) as (tensors, ports):
            first = tensors[0]
            dtype = str(first.dtype).removeprefix("torch.")
            if kind == SUM and self._clique and self._clique.sum(ports, first.numel(), dtype):
                return
            first.copy_(_reduction([tensor.to(first.device) for tensor in tensors], kind))
            self._spread(tensors, ports, 0)

    def broadcast(self, arrays: Sequence[Array], root: int = 0) -> None:
        """Copies ``arrays[root]`` into the others, on the current streams."""
        if not 0 <= root < len(self.devices):
            raise ValueError(f"rsccl: a LocalGroup of {len(self.devices)} has no root {root}")
        with self._collective(arrays) as (tensors, ports):
            self._spread(tensors, ports, root)

    def close(self) -> None:
        """Waits for the transfers in flight, and destroys the communicators."""
        self.closed = True
        self._keepers.shutdown()
        if self._clique is not None:
            self._clique.destroy(_TIMEOUT)

    def __enter__(self) -> LocalGroup:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _spread(self, tensors: list[torch.Tensor], ports: list[Any], root: int) -> None:
        if self._clique is not None:
            return self._clique.broadcast(ports, tensors[root].nbytes, root)
        for tensor in tensors:
            tensor.copy_(tensors[root])

    @contextlib.contextmanager
    def _collective(
        self, arrays: Sequence[Array]
    ) -> Iterator[tuple[list[torch.Tensor], list[Any]]]:
        """Makes the arrays' streams current, and yields contiguous tensors and their ports."""
        if tuple(map(_device_of, arrays)) != self.devices:
            places = ", ".join(map(str, self.devices))
            raise ValueError(f"rsccl: expected one array on each of {places}, in that order")
        streams = [_current_stream(array) for array in arrays]
        with contextlib.ExitStack() as stack:
            tensors = []
            for array, stream in zip(arrays, streams, strict=True):
                stack.enter_context(torch.cuda.stream(stream))
                tensors.append(_arrays.as_tensor(array, written=True).detach())
            if len({(tensor.shape, tensor.dtype) for tensor in tensors}) > 1:
                found = ", ".join(f"{tensor.dtype} {list(tensor.shape)}" for tensor in tensors)
                raise ValueError(f"rsccl: the arrays differ: {found}")
            packed = [_packed(tensor) for tensor in tensors]
            yield packed, list(map(self._port, packed, streams))
            for tensor, result in zip(tensors, packed, strict=True):
                if result is not tensor:
                    tensor.copy_(result)

    def _member(self, device: torch.device) -> int:
        if self.closed:
            raise RuntimeError("rsccl: the LocalGroup is closed")
        if device not in self.devices:
            raise ValueError(f"rsccl: {device} is not in the LocalGroup")
        return self.devices.index(device)

    def _port(self, tensor: torch.Tensor, stream: torch.cuda.Stream) -> tuple[int, int, int]:
        return self._member(tensor.device), tensor.data_ptr(), stream.cuda_stream

    def _keep(self, tensor: torch.Tensor, stream: torch.cuda.Stream) -> None:
        """Keeps the memory of `tensor` from reuse until `stream` has run what it holds now."""
        is_torchs = tensor.untyped_storage().resizable()
        if is_torchs and not isinstance(stream, torch.cuda.ExternalStream):
            tensor.record_stream(stream)
        else:
            # Torch's allocator does not own the memory, or might outlive the stream.
            sent = stream.record_event(torch.cuda.Event(blocking=True))
            self._keepers.submit(_hold, tensor, sent)


def _has_nccl() -> bool:
    try:
        native.nccl_version()
    except OSError:
        return False
    return True


def _hold(tensor: torch.Tensor, until: torch.cuda.Event) -> None:
    with torch.cuda.device(tensor.device):
        until.synchronize()


def _packed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.resolve_conj().resolve_neg().contiguous()


def _reduction(tensors: list[torch.Tensor], kind: Any) -> torch.Tensor:
    """In order, and with narrow floats summed in float32."""
    first = tensors[0]
    is_narrow = first.is_floating_point() and first.itemsize < 4
    total = functools.reduce(_COMBINE[kind], (t.float() if is_narrow else t for t in tensors))
    if kind != dist.ReduceOp.AVG:
        return total
    if first.is_floating_point() or first.is_complex():
        return total / len(tensors)
    if first.dtype == torch.bool:
        raise ValueError("rsccl: AVG is not defined for bool")
    return torch.stack(tensors).sum(0).div(len(tensors), rounding_mode="trunc")


def _as_device(given: int | str | torch.device) -> torch.device:
    device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    if device.type != "cuda" or device.index is None or device.index >= torch.cuda.device_count():
        raise ValueError(f"rsccl: {device} is not one of the {torch.cuda.device_count()} GPUs")
    return device


def _device_of(array: Array) -> torch.device:
    if isinstance(array, torch.Tensor):
        return array.device
    if (index := _arrays.gpu_of(array)) is None:
        raise TypeError(f"rsccl: expected an array on a GPU, not {type(array).__name__}")
    return torch.device("cuda", index)


def _current_stream(array: Array) -> torch.cuda.Stream:
    return _arrays.own_stream(array) or torch.cuda.current_stream(_device_of(array))


def _library(thing: object) -> Any:
    return importlib.import_module(type(thing).__module__.partition(".")[0])


def _allocate_like(array: Array, writer: torch.cuda.Stream) -> tuple[Array, torch.Tensor]:
    """A new array of the library of `array`, and a tensor on it that `writer` may fill."""
    reader = torch.cuda.current_stream(writer.device)
    with torch.cuda.stream(writer):
        if not isinstance(array, torch.Tensor):
            result = _library(array).empty(array.shape, dtype=array.dtype)
            # DLPack makes `writer` wait for whatever last used the memory.
            return result, _arrays.as_tensor(result, written=True)
        tensor = torch.empty(array.shape, dtype=array.dtype, device=writer.device)
    tensor.record_stream(reader)
    return tensor, tensor


def _wait(stream: torch.cuda.Stream, event: Any) -> None:
    if isinstance(event, torch.cuda.Event):
        return stream.wait_event(event)
    if type(event).__module__.partition(".")[0] != "cupy":
        raise TypeError(f"rsccl: expected an event of torch or CuPy, not {type(event).__name__}")
    with torch.cuda.device(stream.device):
        _library(event).cuda.runtime.streamWaitEvent(stream.cuda_stream, event.ptr)
