"""What torch knows of a group and does not tell its backend, for rsccl's messages.

That is the group's description, and whether other ranks may be making it with another backend.
"""

import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

# What torch calls a group that the program has not described.
_UNDESCRIBED = (None, "", "undefined", "default_pg")
_NCCL_MARK = "rsccl/runs_nccl/{}"

# The arguments of the group that torch is making just now.
_making: contextvars.ContextVar[Mapping[str, Any] | None]
_making = contextvars.ContextVar("making", default=None)
# The names of subgroups that this process has seen made without rsccl. Their keys may still lie in
# the store when a later group takes the name.
_names_of_others: set[str] = set()


@contextlib.contextmanager
def making(arguments: Mapping[str, Any], replaced: set[str]) -> Iterator[None]:
    """Goes around torch's making of any group, whatever its backend."""
    asked = str(arguments["backend"]).lower()
    if "nccl" not in replaced and ("nccl" in asked or asked == "undefined"):
        # The mark is a courtesy to other ranks, and must never cost a program its group.
        with contextlib.suppress(Exception):
            _mark_nccl(arguments)
    is_ours = any(name in asked for name in ("rsccl", *replaced))
    if arguments["global_ranks_in_group"] and not is_ours:
        _names_of_others.add(arguments["group_name"])
    for name in replaced:
        watch_direct_use(name)
    token = _making.set(arguments)
    try:
        yield
    finally:
        _making.reset(token)


def _mark_nccl(arguments: Mapping[str, Any]) -> None:
    """Torch's nccl writes nothing by which a rank that runs rsccl could know it."""
    backends = c10d.BackendConfig(arguments["backend"]).get_device_backend_map()
    rank = arguments["group_rank"]
    if rank is None or arguments["group_size"] == 1 or backends.get("cuda") != "nccl":
        return
    store = dist.PrefixStore(f"{arguments['group_name']}/", arguments["store"])
    # The backend of a group of several devices gets the keys of the first.
    for device in {"cuda", "cpu"} - (backends.keys() - {"cuda"}):
        dist.PrefixStore(f"{device}/", store).set(_NCCL_MARK.format(rank), "1")


def _backend_of(store: dist.Store, rank: int) -> str | None:
    """The backend that has left a sign of `rank` in a group's store, unless that is rsccl."""
    # Gloo publishes an address for each rank, and nccl its id for rank 0 at the first call.
    signs = {f"0/{rank}": "gloo", _NCCL_MARK.format(rank): "nccl"}
    if rank == 0:
        signs["0"] = "nccl"
    try:
        return next((backend for key, backend in signs.items() if store.check([key])), None)
    except RuntimeError as error:
        # A store written in Python need not have `check`.
        if isinstance(error, NotImplementedError) or "pure virtual" in str(error):
            return None
        raise


def for_next_group(store: dist.Store) -> tuple[str | None, Callable[[int], str | None] | None]:
    """The description of the group that is being made, and the way to tell that it is mixed."""
    arguments = _making.get()
    if arguments is None:
        return None, None
    description = arguments.get("group_desc")
    has_stale_signs = arguments["group_name"] in _names_of_others
    return (
        None if description in _UNDESCRIBED else description,
        None if has_stale_signs else functools.partial(_backend_of, store),
    )


@functools.cache
def describe_splits() -> None:
    """A group that is split from another gets its description only after it has formed."""
    register = c10d._register_process_group

    def register_and_describe(name: Any, group: Any) -> None:
        register(name, group)
        if group.group_desc not in _UNDESCRIBED:
            sys.modules["rsccl._native"].describe_group(name, group.group_desc)

    c10d._register_process_group = register_and_describe  # type: ignore[assignment]


@functools.cache
def watch_direct_use(name: str) -> None:
    """Gives notice when a program builds the class of a backend that rsccl is to replace."""
    backend = getattr(c10d, {"gloo": "ProcessGroupGloo", "nccl": "ProcessGroupNCCL"}[name], None)
    if backend is None:
        return
    build = backend.__init__

    @functools.wraps(build)
    def build_with_notice(*args: Any, **kwargs: Any) -> None:
        if _making.get() is None:
            _give_notice(backend.__name__)
        build(*args, **kwargs)

    backend.__init__ = build_with_notice


@functools.cache
def _give_notice(name: str) -> None:
    print(
        f"[rsccl] the program builds a {name} itself, which rsccl does not serve: RSCCL_REPLACE "
        "reaches only the groups that torch.distributed's functions make",
        file=sys.stderr,
        flush=True,
    )
