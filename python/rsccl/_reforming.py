"""Gives a backend other members, and tells all in Python that has noted its rank and size."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Sequence, Set
from datetime import timedelta
from typing import Protocol

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rsccl import _attachments, _compat
from rsccl._extension import native


class Follower(Protocol):
    _backend: native.Backend

    def _take_place(self, global_ranks: Sequence[int]) -> None: ...


followers: weakref.WeakSet[Follower] = weakref.WeakSet()


def reform(
    backend: native.Backend,
    uuid: int,
    handles: Iterable[str],
    timeout: timedelta | None,
    keep_waiting: Callable[[], None] | None = None,
) -> None:
    """Torch's `reconfigure` comes here too. `keep_waiting` ends the attempt by raising."""
    if isinstance(handles, str):
        raise TypeError("rsccl: expected a list or a set of handles, not one string")
    group = _group_of(backend)
    is_world = group is not None and group is dist.group.WORLD
    backend._reform(
        uuid, list(handles), not isinstance(handles, Set), is_world, timeout, keep_waiting
    )
    global_ranks = backend.options.global_ranks_in_group
    if group is not None:
        backend._lend_place(group)
        c10d._world.pg_group_ranks[group] = {it: rank for rank, it in enumerate(global_ranks)}
    for follower in list(followers):
        if follower._backend is backend:
            follower._take_place(global_ranks)
    # NCCL's handles and registered pools belong to the old members, who may be dead.
    attached = {} if group is None else _attachments.of(group)
    for key in [key for key, kept in attached.items() if kept not in followers]:
        with contextlib.suppress(dist.DistBackendError):
            attached.pop(key).close()


def failure_of(backend: native.Backend) -> Exception | None:
    try:
        backend._check()
    except dist.DistError as failure:
        return failure
    return None


def _group_of(backend: native.Backend) -> dist.ProcessGroup | None:
    groups = (it for it in c10d._world.pg_map if any(b is backend for b in _compat._backends(it)))
    group = next(groups, None)
    if group is not None and any(
        group._get_backend(it) is not backend for it in group._device_types
    ):
        raise ValueError(
            "rsccl: the group cannot be re-formed, because another backend or "
            "TORCH_DISTRIBUTED_DEBUG=DETAIL has a part in it"
        )
    return group
