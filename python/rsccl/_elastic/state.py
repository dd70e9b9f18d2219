"""Keeps the workers' states whole and alike."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from rsccl._communicator import Communicator


class Stateful(Protocol):
    """A module, an optimizer, a scheduler, or anything else with these two methods."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class Buffers:
    """A copy of the modules' buffers. A forward pass changes them, even in a step that fails."""

    def __init__(self, modules: Sequence[torch.nn.Module]) -> None:
        self._saved = [
            (module, name, buffer, buffer.detach().clone())
            for module in modules
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.layout == torch.strided and not torch.nn.parameter.is_lazy(buffer)
        ]

    def restore(self) -> None:
        for module, name, buffer, values in self._saved:
            # An expanded buffer cannot be written to, and so has not changed.
            if not torch.equal(buffer, values):
                buffer.detach().copy_(values)
            setattr(module, name, buffer)


def share_newest(comm: Communicator, state: Sequence[Stateful], step: int, generation: int) -> int:
    """Gives all ranks the state of the highest step, and returns that step.

    States are equal if their step and the `generation` that last shared them are, unless that is 0.
    """
    versions = torch.empty(comm.size, 2, dtype=torch.int64, device="cpu")
    comm.all_gather(versions, torch.tensor([step, generation], device="cpu"))
    newest = max(listed := versions.tolist())
    holders = [rank for rank, version in enumerate(listed) if version == newest]
    holders = holders if newest[1] else holders[:1]
    lacking = sorted(set(range(comm.size)).difference(holders))
    received = None
    # Whoever has got it passes it on, so the holders double in each round.
    while lacking:
        served, lacking = lacking[: len(holders)], lacking[len(holders) :]
        for holder, target in zip(holders, served, strict=False):
            if comm.rank == holder:
                _send(comm, received or [part.state_dict() for part in state], target)
            elif comm.rank == target:
                received = _receive(comm, holder)
        holders += served
    # Only now, so that a death on the way leaves this rank's own state whole.
    if received is not None:
        if len(received) != len(state):
            raise ValueError(
                f"rsccl: the job's state has {len(received)} parts, and this worker's {len(state)}"
            )
        for part, values in zip(state, received, strict=True):
            part.load_state_dict(values)
    return int(newest[0])


def _send(comm: Communicator, values: list[Any], target: int) -> None:
    """Tensors go one by one, so that the sender never holds a second copy of them all."""
    tensors: list[torch.Tensor] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, thing: object) -> object:
            if not isinstance(thing, torch.Tensor):
                return None
            if type(thing) not in (torch.Tensor, torch.nn.Parameter):
                raise TypeError(
                    "rsccl: an elastic job's state is the same on all workers, so it cannot hold "
                    f"a {type(thing).__name__}"
                )
            if thing.layout != torch.strided:
                return None
            tensors.append(thing)
            # Fused optimizers take a moment's layout to be its parameter's.
            return tuple(thing.shape), torch.empty_like(thing, device="meta").stride(), thing.dtype

    Pickler(outline := io.BytesIO()).dump(values)
    comm.send(torch.tensor([outline.tell()], device="cpu"), target)
    comm.send(torch.frombuffer(outline.getbuffer(), dtype=torch.uint8), target)
    for tensor in tensors:
        comm.send(tensor.detach().cpu(), target)


def _receive(comm: Communicator, holder: int) -> list[Any]:
    def tensor(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        comm.recv(made := torch.empty_strided(shape, strides, dtype=dtype, device="cpu"), holder)
        return made

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, description: Any) -> torch.Tensor:
            return tensor(*description)

    outline = bytearray(int(tensor([1], [1], torch.int64)))
    comm.recv(torch.frombuffer(outline, dtype=torch.uint8), holder)
    return list(Unpickler(io.BytesIO(outline)).load())
