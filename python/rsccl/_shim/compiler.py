"""Compiles the shim for one build of torch. It takes a C++ compiler, and does not import torch."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from rsccl import _native

SOURCE = Path(__file__).with_name("source")
PREBUILT = Path(__file__).with_name("prebuilt")
LIBRARIES = ("libc10.so", "libtorch_cpu.so", "libtorch_python.so")
COMPILE_FLAGS = (
    *("-std=c++20", "-O3", "-DNDEBUG", "-fPIC", "-fno-plt", "-fvisibility=hidden"),
    *("-ffunction-sections", "-fdata-sections", "-I."),
)
# No run path: the engine and torch's libraries are loaded before the shim.
LINK_FLAGS = ("-shared", "-Wl,--gc-sections", "-Wl,--exclude-libs,ALL")
SHOWN_LINES = 30


class BuildError(Exception):
    """The shim could not be built. The message says what to do."""


class Torch(NamedTuple):
    """A build of torch."""

    folder: Path
    version: str
    commit: str

    @classmethod
    def at(cls, folder: Path) -> Torch:
        text = (folder / "version.py").read_text()
        fields = dict(re.findall(r"^(\w+)[^=\n]*= ['\"](.*)['\"]", text, re.MULTILINE))
        return cls(folder, fields["__version__"], fields.get("git_version", ""))

    @property
    def shim_name(self) -> str:
        """The same for the CPU and CUDA builds of a release: the shim uses nothing of CUDA."""
        release = self.version.partition("+")[0]
        return f"torch-{release}-{self.commit[:10]}{sysconfig.get_config_var('EXT_SUFFIX')}"


def identity(torch: Torch) -> str:
    """A digest of all that decides whether a compiled shim fits."""
    # The sizes tell apart builds from one commit, and are equal on all hosts, as times are not.
    sizes = [library.stat().st_size for library in _libraries(torch)]
    facts = (torch.version, torch.shim_name, sizes, _sources(), COMPILE_FLAGS, LINK_FLAGS)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def build(torch: Torch, output: Path) -> None:
    command = [*_compiler(), *COMPILE_FLAGS]
    for folder in _header_folders(torch):
        command += ["-isystem", str(folder)]
    command += shlex.split(os.environ.get("CXXFLAGS", ""))
    sources = _sources()
    units = [name for name in sources if name.endswith(".cc")]
    with tempfile.TemporaryDirectory(prefix="rsccl-shim-") as work, ThreadPoolExecutor() as pool:
        for name, text in sources.items():
            Path(work, name).parent.mkdir(parents=True, exist_ok=True)
            Path(work, name).write_bytes(text)
        list(pool.map(lambda unit: _run([*command, "-c", unit, "-o", f"{unit}.o"], work), units))
        # The runtime comes first: torch exports stray parts of it, which differ by flavour.
        libraries = ["-lstdc++", _native.__file__, *map(str, _libraries(torch))]
        inputs = [*(f"{unit}.o" for unit in units), *libraries]
        _run([*command, *LINK_FLAGS, *inputs, "-o", str(output.absolute())], work)


def _sources() -> dict[str, bytes]:
    own = {file.name: file.read_bytes() for file in sorted(SOURCE.iterdir()) if file.is_file()}
    # One unit includes all of the shim, because most of a compilation goes on torch's headers.
    includes = "".join(f'#include "{name}"\n' for name in own if name.endswith(".cpp"))
    generated = {"shim.cc": f'#define RSCCL_INTERFACE "{_native.INTERFACE}"\n{includes}'}
    return own | {name: text.encode() for name, text in (generated | _native.bindings()).items()}


def _compiler() -> list[str]:
    program, *arguments = shlex.split(os.environ.get("CXX", "").strip() or "c++")
    if (found := shutil.which(program)) is None:
        raise BuildError(f"there is no C++ compiler ({program}); install g++, or name one in CXX")
    return [os.path.abspath(found), *arguments]


def _header_folders(torch: Torch) -> list[Path]:
    python, own = Path(sysconfig.get_path("include")), torch.folder / "include"
    if not (python / "Python.h").exists():
        raise BuildError(f"Python.h is not in {python}; install python3-dev (or python3-devel)")
    if not own.exists():
        raise BuildError(f"torch's headers are not in {own}; reinstall torch")
    return [own, own / "torch/csrc/api/include", python]


def _libraries(torch: Torch) -> list[Path]:
    return [torch.folder / "lib" / name for name in LIBRARIES]


def _run(command: list[str], folder: str) -> None:
    done = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
    if done.returncode != 0:
        output = "\n".join((done.stdout + done.stderr).splitlines()[:SHOWN_LINES])
        raise BuildError(
            f"the compiler failed with status {done.returncode}. It must know C++20; CXX names "
            f"another. If torch has changed its interface, upgrade rsccl.\n{output}"
        )
