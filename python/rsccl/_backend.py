"""Makes a group's backend, and gives it the methods that need torch's Python side."""

import functools
import multiprocessing
import multiprocessing.util
import os
from typing import Any

import torch.distributed as dist

from rsccl import _compat, _hints, _memory, _options, _replace
from rsccl._extension import native


def create(group: Any, pg_options: object) -> native.Backend:
    _prepare_process(os.getpid())
    _compat.choose_flight_recorder()
    store = group.store
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        native.hint_master(store.host)
    _options.check_variables()
    options = _options.translate(pg_options)
    meets_now = not getattr(group, "enable_reconfigure", False)
    native.hint_next_group(*_hints.for_next_group(group.store))
    try:
        return native.Backend._join(_replace.served_name(), group, options, meets_now)
    finally:
        # The hints hold the store, and the engine can let go of that only with the GIL.
        native.hint_next_group(None, None)


@functools.cache
def _prepare_process(pid: int) -> None:
    _compat.install()
    _hints.describe_splits()
    # Children that multiprocessing forks exit without running atexit's handlers.
    is_spawned = multiprocessing.get_start_method(allow_none=True) == "spawn"
    if multiprocessing.parent_process() and not is_spawned:
        multiprocessing.util.Finalize(None, native.prepare_exit, exitpriority=-100)


# Futures and pickles keep only an exception's text, so that is where the engine lists them.
dist.DistBackendError.lost_ranks = property(  # type: ignore[attr-defined]
    lambda error: native.lost_ranks(str(error)),
    doc="The ranks that rsccl knows to have died, left or been cut off, in order.",
)

for _name, _member in {
    "mem_allocator": property(lambda self: _memory.allocator()),
    "register_mem_pool": _memory.register_mem_pool,
    "deregister_mem_pool": _memory.deregister_mem_pool,
    "supports_tensor_alloc": _memory.supports_tensor_alloc,
    "allocate_tensor": _memory.allocate_tensor,
}.items():
    setattr(native.Backend, _name, _member)
