"""Adds compiled shims to the package, or to a wheel of it."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1] / "cpp_shim"


def add_to_package(site: Path, torches: Sequence[Path], cache: Path) -> None:
    """`site` is the folder that holds `rsccl`, with its engine built."""
    # Without site-packages there is no torch to import, which rsccl warns of.
    command: list[str | Path] = [sys.executable, "-S", "-B", "-Wignore", "-m", "rsccl._shim"]
    environment = {**os.environ, "PYTHONPATH": str(site)}
    subprocess.run([*command, cache, *torches], env=environment, check=True)


def add_to_wheel(wheel: Path, torches: Sequence[Path], cache: Path) -> None:
    tool = [sys.executable, "-m", "wheel"]
    with tempfile.TemporaryDirectory() as work:
        subprocess.run([*tool, "unpack", "--dest", work, str(wheel)], check=True)
        (site,) = Path(work).iterdir()
        # In a checkout this is a symbolic link, which maturin leaves out.
        shutil.copytree(SOURCE, site / "rsccl/_shim/source")
        add_to_package(site, torches, cache)
        subprocess.run([*tool, "pack", "--dest-dir", str(wheel.parent), str(site)], check=True)
