"""Finds and loads the shim: the small library between the engine and one build of torch.

Torch has no stable interface for backends, and a shim for another build fails to load, or crashes.
"""

from __future__ import annotations

import importlib.util
from pathlib import Path

from rsccl import _native
from rsccl._shim import cache
from rsccl._shim.compiler import PREBUILT, BuildError, Torch


def find(torch_folder: Path) -> Path:
    """The shim that came with rsccl for this torch, or else one that is compiled here."""
    torch = Torch.at(torch_folder)
    if (prebuilt := PREBUILT / torch.shim_name).exists():
        return prebuilt
    try:
        return cache.obtain(torch, cache.default_folder())
    except (BuildError, OSError) as error:
        raise ImportError(
            f"rsccl came with no shim for torch {torch.version}, and could not compile one: "
            f"{error}\nA newer rsccl may bring it, and `rsccl doctor` compiles it ahead of a job."
        ) from None


def load(path: Path) -> None:
    """Adds the classes that derive from torch's to the engine's module. Import torch first."""
    spec = importlib.util.spec_from_file_location(f"{__name__}.binding", path)
    assert spec is not None and spec.loader is not None
    try:
        binding = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(binding)
        binding.attach(_native)
    except ImportError as error:
        raise ImportError(
            f"rsccl could not load its shim: {error}\nDelete {path}, and it is compiled anew."
        ) from None
