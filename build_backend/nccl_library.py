"""Builds the library that stands in for NCCL. Maturin builds only the extension module."""

from __future__ import annotations

import json
import shutil
import subprocess
from pathlib import Path

import maturin

ROOT = Path(__file__).resolve().parents[1]


def add_to_package(site: Path, target: Path | None = None) -> None:
    """`site` is the folder that holds `rsccl`. In maturin's `target` folder the engine is built."""
    command = ["cargo", "build", "--release", "--package=rsccl-nccl"]
    command += ["--message-format=json-render-diagnostics"]
    command += [f"--target-dir={target}"] if target else []
    # Where there is no Rust, maturin has fetched one.
    env = None if shutil.which("cargo") else maturin._get_env()
    lines = subprocess.check_output(command, cwd=ROOT, env=env, text=True).splitlines()
    made = [name for line in lines for name in json.loads(line).get("filenames", [])]
    (library,) = [Path(name) for name in made if name.endswith("/librsccl_nccl.so")]
    folder = site / "rsccl/_lib"
    # A running program may have the old file mapped.
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    shutil.copy(library, folder)
