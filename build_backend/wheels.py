"""Completes the wheel that maturin has built."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import nccl_library
import shims


def complete(wheel: Path, torches: Sequence[Path], cache: Path, target: Path | None = None) -> None:
    """`cache` is for the shims, and `target` is the folder in which maturin has built."""
    tool = [sys.executable, "-m", "wheel"]
    with tempfile.TemporaryDirectory() as work:
        subprocess.run([*tool, "unpack", "--dest", work, str(wheel)], check=True)
        (site,) = Path(work).iterdir()
        nccl_library.add_to_package(site, target)
        shims.add_with_source(site, torches, cache)
        subprocess.run([*tool, "pack", "--dest-dir", str(wheel.parent), str(site)], check=True)
