"""Reads the ``pg_options`` that a program passes, which were often written for nccl."""

from typing import Any

from rsccl._extension import native

_NCCL_FIELDS = (
    "cga_cluster_size",
    "collnet_enable",
    "cta_policy",
    "max_ctas",
    "min_ctas",
    "net_name",
    "nvls_ctas",
    "traffic_class",
)
_NCCL_UNSET = (None, -(2**31))


def translate(given: Any) -> native.Options:
    from torch._C._distributed_c10d import Backend

    if isinstance(given, native.Options):
        return given
    if given is not None and not isinstance(given, Backend.Options):
        raise TypeError(
            "rsccl: pg_options must be rsccl.Options or the options of one of torch's backends, "
            f"not {type(given).__name__}"
        )
    config = getattr(given, "config", None)
    values = {name: getattr(config, name, None) for name in _NCCL_FIELDS}
    return native.Options(
        high_priority_stream=getattr(given, "is_high_priority_stream", False),
        nccl_config={name: value for name, value in values.items() if value not in _NCCL_UNSET},
    )
