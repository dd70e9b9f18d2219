"""Adds compiled shims to the package."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1] / "cpp_shim"


def add_to_package(site: Path, torches: Sequence[Path], cache: Path) -> None:
    """`site` is the folder that holds `rsccl`, with its engine built."""
    # Without site-packages there is no torch to import, which rsccl warns of.
    command: list[str | Path] = [sys.executable, "-S", "-B", "-Wignore", "-m", "rsccl._shim"]
    environment = {**os.environ, "PYTHONPATH": str(site)}
    subprocess.run([*command, cache, *torches], env=environment, check=True)


def add_with_source(site: Path, torches: Sequence[Path], cache: Path) -> None:
    # In a checkout this is a symbolic link, which maturin leaves out.
    shutil.copytree(SOURCE, site / "rsccl/_shim/source")
    add_to_package(site, torches, cache)
