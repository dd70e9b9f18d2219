"""Makes the name "rsccl" known to torch. It runs on ``import torch``, so it does little."""

import atexit
import sys
import warnings
from typing import Any

_is_registered = False


def autoload() -> None:
    """Torch's entry point. It never raises, since that would break ``import torch``."""
    try:
        _register()
    except Exception as error:
        warnings.warn(f"rsccl could not register itself with torch: {error!r}", stacklevel=2)


def _register() -> None:
    global _is_registered
    # If torch is not loaded yet, this import calls `autoload` in its turn.
    import torch.distributed as dist

    if _is_registered or not dist.is_available():
        return
    _is_registered = True
    from rsccl import _replace

    dist.Backend.register_backend("rsccl", _create, extended_api=True, devices=["cpu", "cuda"])
    _replace.install()
    # Registered this early, it runs after the program's own handlers, which may still communicate.
    atexit.register(_prepare_exit)


def _create(group: Any, pg_options: object) -> Any:
    from rsccl._backend import create

    return create(group, pg_options)


def _prepare_exit() -> None:
    if native := sys.modules.get("rsccl._native"):
        native.prepare_exit()
