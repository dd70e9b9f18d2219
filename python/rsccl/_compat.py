"""Extends to rsccl the functions of torch that know only its own backends.

They are wrapped when the first rsccl group is made, and do as before for every other group.
"""

import contextlib
import functools
import os
import re
import sys
import types
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rsccl._extension import native
from rsccl._replace import is_ours

# The methods of groups and backends, under the names of every version of torch.
_COLLECTIVE = re.compile("_?(all_?)?(reduce|gather|scatter|broadcast|to_?all|barrier)")


def _backends(group: Any) -> list[Any]:
    """The distinct backends of a group, out of their debugging wrappers."""
    group = c10d._get_default_group() if group is None else group
    backends = (group._get_backend(device) for device in getattr(group, "_device_types", []))
    return list({id(b): b for b in (getattr(b, "wrapped_pg", b) for b in backends)}.values())


def _monitored_barrier(
    original: Callable[..., None],
    group: Any = None,
    timeout: timedelta | float | None = None,
    wait_all_ranks: bool = False,
) -> None:
    ours = [backend for backend in _backends(group) if is_ours(backend)]
    if not ours or dist.get_backend(group) != "rsccl":
        return original(group, timeout, wait_all_ranks)
    if isinstance(timeout, int | float):
        timeout = timedelta(seconds=timeout)
    timeout = ours[0].options._timeout if timeout is None else timeout
    ours[0].monitored_barrier(timeout, wait_all_ranks)


def _set_pg_timeout(original: Callable[..., None], timeout: timedelta, group: Any = None) -> None:
    backends = _backends(group)
    for backend in filter(is_ours, backends):
        backend._set_default_timeout(timeout)
    if not backends or not all(map(is_ours, backends)):
        original(timeout, group)


def _add_ephemeral_timeout_for_all_pgs(original: Callable[..., None], timeout: timedelta) -> None:
    original(timeout)
    for group in c10d._world.pg_map:
        for backend in filter(is_ours, _backends(group)):
            backend._add_ephemeral_timeout(timeout)


def _create_shrunk_process_group(
    original: Callable[..., Any], backend: Any, ranks: Any, metadata: Any, *rest: Any
) -> Any:
    """Torch gives a shrunk group one device type, and labels it gloo or nccl whatever it is.

    DDP trusts the label, and would crash on casting the backend to gloo's class.
    """
    if is_ours(backend):
        # Torch would connect to the store again, which may have died with rank 0.
        store = metadata["store"]
        metadata = {**metadata, "store": types.SimpleNamespace(clone=lambda: store)}
    group = original(backend, ranks, metadata, *rest)
    if is_ours(backend):
        kind = dist.ProcessGroup.BackendType.CUSTOM
        group._set_default_backend(kind)
        for pair in metadata["backend_config"].split(","):
            group._register_backend(torch.device(pair.split(":")[0]), kind, backend)
    return group


@contextlib.contextmanager
def _time_estimator(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Torch does not end an estimate whose block raises, and all later calls would be skipped."""
    raised = None
    with original(*args, **kwargs) as estimate:
        try:
            yield estimate
        except BaseException as error:
            raised = error
    if raised is not None:
        raise raised


def _sequence_number(original: Callable[[Any], int], group: Any) -> int:
    """Torch 2.11 does not ask a plugin for it."""
    ours = [backend for backend in _backends(group) if is_ours(backend)]
    if ours and group._get_backend_name() == "custom":
        return int(ours[0]._get_sequence_number_for_group())
    return original(group)


def _reconfigure_under_two_labels() -> None:
    """In a shrunk group, or in place of nccl, rsccl has two labels, which torch counts as two."""

    def on_backend(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def method(group: Any, *args: Any) -> Any:
            try:
                return original(group, *args)
            except RuntimeError as error:
                backends = _backends(group) if "multiple backends" in str(error) else []
                if len(backends) != 1 or not is_ours(backends[0]):
                    raise
            member = getattr(backends[0], name)
            return member(*args) if callable(member) else member

        return method

    groups: Any = dist.ProcessGroup
    for name in ("get_reconfigure_handle", "reconfigure"):
        setattr(groups, name, on_backend(name, getattr(groups, name)))
    supports = groups.supports_reconfigure.fget
    groups.supports_reconfigure = property(on_backend("supports_reconfigure", supports))


def _register_comm_hook(original: Callable[..., None], reducer: Any, state: Any, hook: Any) -> None:
    """PowerSGD calls collectives from callbacks. On the CPU those would race the next bucket's, so
    each bucket is finished first. On a GPU callbacks run at once anyway."""

    def in_turn(state: Any, bucket: dist.GradBucket) -> Any:
        future = hook(state, bucket)
        if bucket.buffer().is_cpu:
            future.wait()
        return future

    power_sgd = sys.modules.get("torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook")
    races = power_sgd is not None and isinstance(state, power_sgd.PowerSGDState)
    races = races and any(map(is_ours, _backends(state.process_group)))
    original(reducer, state, in_turn if races else hook)


def _let_callbacks_pass_a_waiting_one() -> None:
    """rsccl cannot otherwise tell a callback that waits for a future from one that is slow."""
    futures: Any = torch._C.Future
    original = futures.wait

    @functools.wraps(original)
    def wait(self: Any) -> Any:
        native.wait_in_turn(self)
        return original(self)

    futures.wait = wait


def _give_direct_callers_work() -> None:
    for kind in (dist.ProcessGroup, native.Backend):
        for name in filter(_COLLECTIVE.match, dir(kind)):
            setattr(kind, name, native.wanting_work(getattr(kind, name)))


def _wrap(name: str, extension: Callable[..., Any]) -> None:
    original = getattr(c10d, name, None) or getattr(dist, name)
    wrapper = functools.wraps(original)(lambda *args, **kw: extension(original, *args, **kw))
    for module in (c10d, dist):
        if getattr(module, name, None) is original:
            setattr(module, name, wrapper)


def choose_flight_recorder() -> None:
    """Keeps torch 2.16's recorder off unless asked for: it doubles the cost of a small call."""
    self_recording: set[str] = getattr(c10d, "_FR_SELF_RECORDING_BACKENDS", set())
    if os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE"):
        self_recording.discard("rsccl")
    else:
        self_recording.add("rsccl")


@functools.cache
def install() -> None:
    _wrap("_create_shrunk_process_group", _create_shrunk_process_group)
    _wrap("monitored_barrier", _monitored_barrier)
    _wrap("_register_comm_hook", _register_comm_hook)
    _wrap("_time_estimator", _time_estimator)
    _let_callbacks_pass_a_waiting_one()
    native.install_shortcuts()
    _give_direct_callers_work()
    if hasattr(dist, "_reconfigure"):
        _reconfigure_under_two_labels()
    if not hasattr(dist, "set_timeout"):
        groups: Any = dist.ProcessGroup
        numbered = groups._get_sequence_number_for_group
        groups._get_sequence_number_for_group = lambda group: _sequence_number(numbered, group)
        _wrap("_set_pg_timeout", _set_pg_timeout)
    if not hasattr(torch._C._distributed_c10d.Backend, "_add_ephemeral_timeout"):
        _wrap("_add_ephemeral_timeout_for_all_pgs", _add_ephemeral_timeout_for_all_pgs)
