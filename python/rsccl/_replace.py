"""Serves the names in RSCCL_REPLACE, by standing between torch and its making of groups.

Torch builds its own backends by name, so the group is made as "rsccl" and then given back the name
that was asked for. The same place mends what torch does differently once any plugin is installed.
"""

import contextlib
import contextvars
import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

_REPLACEABLE = ("nccl", "gloo")

# The name under which rsccl is making a group just now.
_serving: contextvars.ContextVar[str | None] = contextvars.ContextVar("serving", default=None)
# Whether rsccl stands in for gloo in that group, or leaves its CUDA tensors to another backend.
_is_like_gloo = contextvars.ContextVar("is_like_gloo", default=False)


def stands_in_for_nccl() -> bool:
    return not _is_like_gloo.get()


def served_name() -> str:
    return _serving.get() or "rsccl"


def replaced_names() -> set[str]:
    value = os.environ.get("RSCCL_REPLACE", "")
    names = {name.strip().lower() for name in value.split(",")} - {""}
    if not names <= set(_REPLACEABLE):
        raise ValueError(f"RSCCL_REPLACE={value} is not valid; use nccl, gloo or nccl,gloo")
    return names


def is_ours(backend: object) -> bool:
    return type(getattr(backend, "wrapped_pg", backend)).__module__ == "rsccl._native"


def install() -> None:
    make_group, split_source = c10d._new_process_group_helper, c10d._get_split_source

    @functools.wraps(make_group)
    def new_process_group_helper(*args: Any, **kwargs: Any) -> Any:
        from rsccl import _hints

        call = inspect.signature(make_group).bind(*args, **kwargs)
        with _hints.making(call.arguments, replaced_names()):
            return _make_group(make_group, call)

    @functools.wraps(split_source)
    def get_split_source(*args: Any) -> Any:
        # Torch would have nccl split a communicator of rsccl's, or wait for rsccl to join a split.
        source = split_source(*args)
        return None if _serving.get() or is_ours(source) else source

    c10d._new_process_group_helper = new_process_group_helper
    c10d._get_split_source = get_split_source  # type: ignore[assignment]
    # A bad setting is refused when a group is made.
    with contextlib.suppress(ValueError):
        for name in replaced_names():
            from rsccl import _hints

            _hints.watch_direct_use(name)


def _make_group(make_group: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    asked, replaced = call.arguments["backend"], replaced_names()
    if not replaced and ":" not in asked and asked != "rsccl":
        return make_group(*call.args, **call.kwargs)

    config = c10d.BackendConfig(asked)
    names = config.get_device_backend_map()
    ours = {device: name for device, name in names.items() if name in {"rsccl", *replaced}}
    is_replacing = not replaced.isdisjoint(ours.values())
    if is_replacing:
        _announce(",".join(sorted(replaced)))
        pairs = (f"{device}:{'rsccl' if device in ours else names[device]}" for device in names)
        call.arguments["backend"] = ",".join(pairs)
    token = _serving.set(ours.get("cuda") or ours.get("cpu"))
    role = _is_like_gloo.set(ours.get("cuda", "gloo") == "gloo")
    try:
        group, store = make_group(*call.args, **call.kwargs)
    finally:
        _is_like_gloo.reset(role)
        _serving.reset(token)
    if not isinstance(group, dist.ProcessGroup):
        return group, store

    types = dict(dist.Backend.backend_type_map)
    if "gloo" in replaced:
        # DDP's logger casts the backend of a group of gloo's type to gloo's class, unchecked.
        types["gloo"] = types["rsccl"]
    if is_replacing:
        c10d._world.pg_map[group] = (asked, store)
        c10d._world.pg_backend_config[group] = str(config)
        for device, name in ours.items():
            place = torch.device(device)
            group._register_backend(place, types[name], group._get_backend(place))
    # With any plugin registered, torch 2.11 gives a group of mixed backends no default one.
    if is_replacing or group._get_backend_name() == "undefined":
        group._set_default_backend(types[names.get("cuda") or next(iter(names.values()))])
    return group, store


@functools.cache
def _announce(names: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"[rsccl] RSCCL_REPLACE is set: rsccl serves {names}", file=sys.stderr, flush=True)
