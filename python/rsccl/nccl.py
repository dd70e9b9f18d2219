"""For libraries that call NCCL themselves: raw ``ncclComm_t`` handles, and a stand-in for it."""

from __future__ import annotations

import importlib
import weakref
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist

from rsccl import _attachments, _options
from rsccl._communicator import Communicator
from rsccl._extension import native
from rsccl._replace import is_ours

__all__ = [
    "Handle",
    "Registration",
    "close_all",
    "create",
    "destroy",
    "handle",
    "library_path",
    "unique_id",
]

_DESTROY_TIMEOUT = timedelta(seconds=30)

# Garbage collection must not destroy a communicator: the other ranks may still be using theirs.
_owned: dict[Handle, native.RawComm] = {}


class Registration(Protocol):
    """An entry in the registry of torch's symmetric memory. It lasts while this object does."""

    def unregister(self) -> None: ...
    def __enter__(self) -> Registration: ...
    def __exit__(self, *exception: object) -> None: ...


class Handle:
    """An ``ncclComm_t``, owned or borrowed. :func:`handle` and :func:`create` make one."""

    def __init__(self, address: Callable[[], int], rank: int, size: int, device: int) -> None:
        self.rank, self.size, self.device = rank, size, torch.device("cuda", device)
        self.is_owned = False
        self._address: Callable[[], int] | None = address
        self._registrations: weakref.WeakSet[Registration] = weakref.WeakSet()

    @property
    def ptr(self) -> int:
        """The ``ncclComm_t``. It raises once the handle is closed or its group has ended."""
        if self._address is None:
            raise RuntimeError("rsccl: the NCCL handle is closed")
        return self._address()

    @property
    def closed(self) -> bool:
        return self._address is None

    def register(self, group_name: str) -> Registration:
        """Makes this the communicator that the NCCL flavour of torch's symmetric memory uses for
        `group_name`, until the registration is dropped or the handle is closed."""
        if not hasattr(torch._C._distributed_c10d, "_register_external_nccl_comm"):
            raise NotImplementedError(
                f"rsccl: torch {torch.__version__} has no registry for outside NCCL communicators; "
                "torch 2.16 has one, like every release since 2.13"
            )
        registry = importlib.import_module("torch.distributed._symmetric_memory._nccl")
        made: Registration = registry.register_external_nccl_comm(
            group_name, self.ptr, self.device, self
        )
        self._registrations.add(made)
        return made

    def close(self) -> None:
        """Gives up the handle, and destroys its communicator if it owns it. All ranks do alike."""
        self._address = None
        for registration in list(self._registrations):
            registration.unregister()
        if (comm := _owned.pop(self, None)) is not None:
            comm.destroy(_DESTROY_TIMEOUT)

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self.closed else "owned" if self.is_owned else "borrowed"
        return f"<rsccl.nccl.Handle, rank {self.rank} of {self.size} on {self.device}, {state}>"


def library_path() -> str:
    """The library that has NCCL's C interface and is served by rsccl."""
    return str(Path(__file__).absolute().parent / "_lib" / "librsccl_nccl.so")


def unique_id() -> bytes:
    """A new ``ncclUniqueId`` for one :func:`create` on each rank, good while this process lives."""
    return native.nccl_unique_id()


def create(
    id: bytes, rank: int, size: int, *, timeout: timedelta = dist.constants.default_pg_timeout
) -> Handle:
    """A new communicator on the current device, once all `size` ranks have called this."""
    if not 0 <= rank < size:
        raise ValueError(f"rsccl: a communicator of {size} has no rank {rank}")
    _options.check_variables()
    device = torch.cuda.current_device()
    comm = native.RawComm(id, (rank, size), device, timeout)
    made = Handle(lambda: comm.address, rank, size, device)
    made.is_owned, _owned[made] = True, comm
    return made


def destroy(handle: Handle) -> None:
    """Closes a handle that owns its communicator."""
    if not handle.is_owned:
        raise ValueError("rsccl: the handle is borrowed; its communicator goes with its group")
    handle.close()


def close_all() -> None:
    """Closes every handle that owns its communicator, newest first."""
    for owner in reversed(list(_owned)):
        owner.close()


def handle(group: dist.ProcessGroup | None = None, *, fresh: bool = False) -> Handle:
    """A communicator of the ranks of `group` on the current device. All of them call this together.

    It is the group's own if the group has one, and else a new one; either way the handle is kept
    for later calls, and closed with the group. With `fresh` it is always new, and the caller's.
    """
    group = _attachments.resolve(group)
    if fresh:
        return _create_for(group)
    device = torch.cuda.current_device()
    attached = _attachments.of(group)
    known: Handle | None = attached.get((Handle, device))
    if known is None or known.closed:
        known = attached[Handle, device] = _borrow(group, device) or _create_for(group)
    return known


def _borrow(group: dist.ProcessGroup, device: int) -> Handle | None:
    if torch.device("cuda") not in group._device_types:
        return None
    backend: Any = group._get_backend(torch.device("cuda"))
    backend = getattr(backend, "wrapped_pg", backend)
    if not hasattr(backend, "_comm_ptr") or (
        is_ours(backend) and backend._gpu() not in (-1, device)
    ):
        return None

    def address() -> int:
        with torch.cuda.device(device):
            return int(backend._comm_ptr())

    # Torch's nccl backend answers 0 until its first collective.
    return Handle(address, group.rank(), group.size(), device) if address() else None


def _create_for(group: dist.ProcessGroup) -> Handle:
    comm = Communicator.of(group)
    return create(comm._share_id(unique_id), comm.rank, comm.size, timeout=comm._timeout)
