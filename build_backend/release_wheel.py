"""Writes the wheel for users: the engine, and a shim for every release of torch that it serves."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import manylinux
import torch_releases
import wheels

ROOT = Path(__file__).resolve().parents[1]
MOST_BYTES = 20_000_000
# Loaded before a shim is, and so neither looked for nor copied into the wheel.
LOADED_FIRST = ("libc10.so", "libtorch_cpu.so", "libtorch_python.so", "librsccl_engine.so")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/build-wheel", description=__doc__)
    parser.add_argument(
        "--torch",
        action="append",
        metavar="VERSION|FOLDER",
        help="a release, or the package folder of an installed torch; repeat it for several "
        "(default: every release from the oldest supported)",
    )
    parser.add_argument("--output", type=Path, default=ROOT / "dist", help="default: dist/")
    parser.add_argument(
        "--local", action="store_true", help="use this machine's compiler, for this machine alone"
    )
    args = parser.parse_args()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rsccl", "build")
    cache.mkdir(parents=True, exist_ok=True)
    if not args.local:
        os.environ.update(manylinux.toolchain(cache))
    torches = [
        torch_releases.fetch(named, cache) if _is_version(named) else _checked(Path(named))
        for named in args.torch or torch_releases.supported()
    ]
    # What one compiler made must not be taken for the other's.
    target = ROOT / "target" / ("local" if args.local else manylinux.PLATFORM)
    with tempfile.TemporaryDirectory() as work:
        wheel = _build_engine(target, Path(work, "built"))
        wheels.complete(wheel, torches, target / "shims", target)
        if not args.local:
            wheel = _audit(wheel, Path(work, "audited"))
        if (size := wheel.stat().st_size) > MOST_BYTES:
            sys.exit(f"the wheel has {size:,} bytes, and may have {MOST_BYTES:,}")
        args.output.mkdir(parents=True, exist_ok=True)
        print(f"Wrote {shutil.copy(wheel, args.output)} ({size / 1e6:.1f} MB)")


def _is_version(named: str) -> bool:
    return named[:1].isdigit() and "/" not in named


def _checked(folder: Path) -> Path:
    if not (folder / "version.py").is_file():
        sys.exit(f"{folder} is neither a version nor a package folder of torch")
    return folder


def _build_engine(target: Path, output: Path) -> Path:
    command = [sys.executable, "-m", "maturin", "build", "--release", "--compatibility=linux"]
    places = [f"--interpreter={sys.executable}", f"--target-dir={target}", f"--out={output}"]
    subprocess.run([*command, *places], cwd=ROOT, check=True)
    (wheel,) = output.iterdir()
    return wheel


def _audit(wheel: Path, output: Path) -> Path:
    """Gives the wheel its platform's tag, or fails if a library needs more than that promises."""
    command = [sys.executable, "-m", "auditwheel", "repair", f"--plat={manylinux.PLATFORM}"]
    excluded = [f"--exclude={name}" for name in LOADED_FIRST]
    subprocess.run([*command, "--only-plat", *excluded, f"-w{output}", str(wheel)], check=True)
    (audited,) = output.iterdir()
    return audited


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"scripts/build-wheel: {error}")
