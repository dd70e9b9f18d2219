"""Reads the ``pg_options`` that a program passes, which were often written for nccl.

docs/nccl-settings.md says what becomes of each of that backend's options and variables.
"""

import functools
import os
import warnings
from typing import Any

from rsccl import _replace
from rsccl._extension import native

# The fields of torch's options that `translate` reads.
READ = frozenset(
    {
        "config",
        "encryption_psk",
        "is_high_priority_stream",
        "lazy_init",
        "use_pg_for_symm_mem_rendezvous",
    }
)
# Those that have no meaning here, or that torch fills in itself.
PASSED_OVER = frozenset(
    {
        "_timeout",
        "backend",
        "enable_reconfigure",
        "global_ranks_in_group",
        "group_desc",
        "group_name",
        "split_color",
        "split_from",
    }
)
# The same for their `config`. The engine takes each other field, or refuses it by name.
CONFIG_PASSED_OVER = frozenset({"blocking", "split_share"})

_UNSET = (None, -(2**31))
_KEY_VARIABLE = "TORCH_NCCL_ENCRYPTION_PSK"
_HOOK_VARIABLES = (
    "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
    "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
)


def translate(given: Any) -> native.Options:
    from torch._C._distributed_c10d import Backend

    if isinstance(given, native.Options):
        return given
    if given is not None and not isinstance(given, Backend.Options):
        raise TypeError(
            "rsccl: pg_options must be rsccl.Options or the options of one of torch's backends, "
            f"not {type(given).__name__}"
        )
    # Beside torch's nccl, rsccl is shown the options that are meant for it.
    if hasattr(given, "config") and _replace.stands_in_for_nccl():
        return _from_nccl(given)
    return native.Options(high_priority_stream=getattr(given, "is_high_priority_stream", False))


def _fields(kind: type) -> list[str]:
    return [name for name in dir(kind) if isinstance(getattr(kind, name), property)]


def _from_nccl(given: Any) -> native.Options:
    if getattr(given, "encryption_psk", None) is not None:
        raise _cannot_encrypt("encryption_psk")
    # A subclass may hold more, for its own use.
    torchs = next(kind for kind in type(given).__mro__ if kind.__module__.startswith("torch."))
    for name in sorted(set(_fields(torchs)) - READ - PASSED_OVER):
        if getattr(given, name) != getattr(torchs(), name):
            raise ValueError(
                f"rsccl: pg_options.{name} is set, and is newer than this rsccl; "
                "unset it, or upgrade rsccl"
            )
    config = {name: getattr(given.config, name) for name in _fields(type(given.config))}
    options = native.Options(
        high_priority_stream=given.is_high_priority_stream,
        nccl_config={
            name: value
            for name, value in config.items()
            if value not in _UNSET and name not in CONFIG_PASSED_OVER
        },
    )
    options._lazy_init = getattr(given, "lazy_init", False)
    options._rendezvous_in_group = getattr(given, "use_pg_for_symm_mem_rendezvous", False)
    return options


def check_variables() -> None:
    """Speaks up about the variables of torch's nccl that ask for what rsccl does not do."""
    if not _replace.stands_in_for_nccl():
        return
    if os.environ.get(_KEY_VARIABLE):
        raise _cannot_encrypt(_KEY_VARIABLE)
    for name in _HOOK_VARIABLES:
        if os.environ.get(name, "").lower() in ("1", "y", "yes", "t", "true"):
            _warn_of_hook(name)


def _cannot_encrypt(setting: str) -> ValueError:
    return ValueError(
        f"rsccl: {setting} asks for encryption, but rsccl's own sockets have none, and they carry "
        "CPU tensors and objects; use torch's nccl for this group, or unset it"
    )


@functools.cache
def _warn_of_hook(name: str) -> None:
    warnings.warn(
        f"rsccl: {name} is not honoured, which can cost speed but changes no result; "
        "allocate from a MemPool and pass it to the backend's register_mem_pool()",
        stacklevel=1,
    )
