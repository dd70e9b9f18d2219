"""Keeps things with a torch group, and closes them when the group is destroyed."""

from __future__ import annotations

import functools
from typing import Any, Protocol

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


class Closeable(Protocol):
    def close(self) -> None: ...


_by_group: dict[str, dict[object, Closeable]] = {}


def resolve(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """`group`, or the default one, once sure that this rank can use it."""
    group = c10d._get_default_group() if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"rsccl: expected a process group that this rank is in, not {group!r}")
    if group not in c10d._world.pg_map:
        raise ValueError("rsccl: the group was destroyed, or torch.distributed did not make it")
    return group


def of(group: dist.ProcessGroup) -> dict[object, Any]:
    """What is kept with `group`, under keys of the caller's choice."""
    return of_name(group.group_name)


def of_name(name: str) -> dict[object, Any]:
    _watch_groups()
    return _by_group.setdefault(name, {})


def _release(name: str) -> None:
    for attached in reversed(_by_group.pop(name, {}).values()):
        attached.close()


@functools.cache
def _watch_groups() -> None:
    # Destroying, aborting and shrinking all end in these, even for a caller who imported
    # `destroy_process_group` by name long before.
    unregister, unregister_all = c10d._unregister_process_group, c10d._unregister_all_process_groups

    def unregister_and_release(name: Any) -> None:
        unregister(name)
        _release(name)

    def unregister_and_release_all() -> None:
        unregister_all()
        for name in reversed(list(_by_group)):
            _release(name)

    c10d._unregister_process_group = unregister_and_release  # type: ignore[assignment]
    c10d._unregister_all_process_groups = unregister_and_release_all
