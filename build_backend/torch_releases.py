"""The headers and libraries of torch's releases, from the index that pip is set to use."""

from __future__ import annotations

import json
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

from target_torch import OLDEST

# What `rsccl._shim.compiler` reads.
NEEDED = (
    "torch/version.py",
    "torch/include/",
    "torch/lib/libc10.so",
    "torch/lib/libtorch_cpu.so",
    "torch/lib/libtorch_python.so",
)
PIP = (sys.executable, "-m", "pip")


def supported() -> list[str]:
    """Every release from the oldest that rsccl serves, if it has a wheel for this Python."""
    listing = subprocess.check_output([*PIP, "index", "versions", "--json", "torch"])
    versions = reversed(json.loads(listing)["versions"])
    return [version for version in versions if tuple(map(int, version.split(".")[:2])) >= OLDEST]


def fetch(version: str, cache: Path) -> Path:
    """A `torch` package folder with no more than a shim is built from."""
    kept = cache / f"torch-{version}-{sysconfig.get_config_var('SOABI')}"
    if not kept.exists():
        with tempfile.TemporaryDirectory(dir=cache) as work:
            only_torch = ["--no-deps", "--no-cache-dir", "--only-binary=:all:", f"torch=={version}"]
            subprocess.run([*PIP, "download", "--dest", work, *only_torch], check=True)
            (wheel,) = Path(work).iterdir()
            with zipfile.ZipFile(wheel) as archive:
                members = [name for name in archive.namelist() if name.startswith(NEEDED)]
                archive.extractall(Path(work, "site"), members)
            Path(work, "site").rename(kept)
    return kept / "torch"
