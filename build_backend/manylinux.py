"""A compiler whose output runs wherever manylinux_2_28 does, put together from conda-forge."""

from __future__ import annotations

import platform
import shutil
import subprocess
import sys
from pathlib import Path

MACHINE = platform.machine()
PLATFORM = f"manylinux_2_28_{MACHINE}"
SUBDIR = "linux-64" if MACHINE == "x86_64" else f"linux-{MACHINE}"
TRIPLE = f"{MACHINE}-conda-linux-gnu"
# From 13 on, <iostream> would pull a second std::cout out of the archive that is named below.
GCC = "12"
# Its symbols are the newest that the platform allows.
OLDEST_LIBSTDCXX = "7.5"


def toolchain(cache: Path) -> dict[str, str]:
    """Installs the compiler if need be, and returns the variables that make builds use it."""
    prefix = cache / f"gcc-{GCC}-{PLATFORM}"
    if not (prefix / "ready").exists():
        _install(prefix)
        (prefix / "ready").touch()
    tool = f"{prefix}/bin/{TRIPLE}"
    return {
        "CC": f"{tool}-gcc",
        "CXX": f"{tool}-g++",
        f"CARGO_TARGET_{MACHINE.upper()}_UNKNOWN_LINUX_GNU_LINKER": f"{tool}-gcc",
    }


def _install(prefix: Path) -> None:
    if shutil.which("micromamba") is None:
        sys.exit("a manylinux wheel needs micromamba, to fetch its compiler; or pass --local")
    shutil.rmtree(prefix, ignore_errors=True)
    old = prefix / "oldest-libstdcxx"
    _create(prefix, f"gxx_impl_{SUBDIR}={GCC}", f"sysroot_{SUBDIR}=2.28")
    _create(old, "--no-deps", f"libstdcxx-ng={OLDEST_LIBSTDCXX}")
    (gcc,) = (prefix / "lib/gcc" / TRIPLE).iterdir()
    # It would put this prefix into every library's run path.
    (gcc / "specs").unlink()
    # Torch and the shim must share one C++ runtime, so it cannot be linked statically. As in
    # manylinux's own images, the archive gives only the few functions that the old library lacks.
    (gcc / "libstdc++.so").unlink()
    (gcc / "libstdc++.so").write_text(f'INPUT("{old}/lib/libstdc++.so.6" "{gcc}/libstdc++.a")\n')
    # Debian's pyconfig.h includes the real one from here.
    multiarch = f"usr/include/{MACHINE}-linux-gnu"
    (prefix / TRIPLE / "sysroot" / multiarch).symlink_to(f"/{multiarch}")


def _create(prefix: Path, *packages: str) -> None:
    command = ["micromamba", "create", "--quiet", "--yes", "--override-channels", "-cconda-forge"]
    subprocess.run([*command, "--prefix", str(prefix), *packages], check=True)
