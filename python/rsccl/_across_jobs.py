"""A process group whose ranks belong to different jobs."""

import functools
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, cast

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rsccl import _compat
from rsccl._extension import native

_groups: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


def join_group(
    store: dist.Store,
    rank: int,
    size: int,
    *,
    name: str = "joined",
    timeout: timedelta = dist.constants.default_pg_timeout,
    options: native.Options | None = None,
) -> dist.ProcessGroup:
    """A group of all who meet in `store` under `name`, whatever their default groups are, if any.

    Ranks in calls on it, such as ``src``, are the group's own.
    """
    if not 0 <= rank < size:
        raise ValueError(f"rsccl: a group of {size} has no rank {rank}")
    if name in c10d._world.pg_names.values() or name.isdigit():
        raise ValueError(f"rsccl: the name {name!r} is taken, or is one that torch gives out")
    _extend_torch()
    made, _ = c10d._new_process_group_helper(
        size, rank, [], "rsccl", store, cast(Any, name), backend_options=options, timeout=timeout
    )
    group = cast(dist.ProcessGroup, made)
    c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
    _groups.add(group)
    return group


def _get_rank(original: Callable[..., int], group: Any = None) -> int:
    """Torch would look the default group's rank up among those of `group`."""
    return int(group.rank()) if group is not None and group in _groups else original(group)


def _hash_ranks_to_str(original: Callable[..., str], ranks: list[int]) -> str:
    """Torch 2.11 salts a new group's name with the number of groups, which these make differ."""
    names = c10d._world.pg_names
    hidden = {group: names.pop(group) for group in _groups if group in names}
    try:
        return original(ranks)
    finally:
        names.update(hidden)


@functools.cache
def _extend_torch() -> None:
    _compat._wrap("_hash_ranks_to_str", _hash_ranks_to_str)
    _compat._wrap("get_rank", _get_rank)
