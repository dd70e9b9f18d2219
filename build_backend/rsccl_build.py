"""The PEP 517 backend: maturin builds the engine, and a shim is added for the user's torch.

c10d has no stable ABI, and build isolation hides the torch that is already installed. So that one
is looked for. Where there is none, the build takes the newest, as the installer is about to.
"""

from __future__ import annotations

import os
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import maturin
from maturin import (
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

import nccl_library
import shims
import wheels
from target_torch import REQUIREMENT, find_torch, visible_torch

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, Any] | None

# Otherwise maturin warns, wrongly, that pip will not use it.
os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    _check_tools()
    torch = [] if find_torch() else [REQUIREMENT]
    return [*maturin.get_requires_for_build_wheel(config_settings), *torch]


get_requires_for_build_editable = get_requires_for_build_wheel


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    torch = _choose_torch()
    name = str(maturin.build_wheel(wheel_directory, config_settings, metadata_directory))
    with tempfile.TemporaryDirectory() as cache:
        wheels.complete(Path(wheel_directory, name), [torch], Path(cache))
    return name


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    torch = _choose_torch()
    name = str(maturin.build_editable(wheel_directory, config_settings, metadata_directory))
    nccl_library.add_to_package(Path("python").absolute())
    with tempfile.TemporaryDirectory() as cache:
        shims.add_to_package(Path("python").absolute(), [torch], Path(cache))
    return name


def _choose_torch() -> Path:
    folder = find_torch() or visible_torch()
    if folder is None:
        sys.exit(f"rsccl is compiled against torch: first run pip install '{REQUIREMENT}'")
    print(f"Building rsccl against {folder}", flush=True)
    return folder


def _check_tools() -> None:
    """Fails before gigabytes of torch are downloaded for a build that cannot succeed."""
    if sys.platform != "linux":
        sys.exit("rsccl runs on Linux only")
    if not (os.environ.get("CXX") or shutil.which("c++")):
        sys.exit("rsccl needs a C++20 compiler: install g++, or name another in CXX")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        sys.exit("rsccl needs Python's headers: install python3-dev (or python3-devel)")
