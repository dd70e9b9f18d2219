"""Finds the torch of the environment that an installer is installing into."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

OLDEST = (2, 11)
REQUIREMENT = "torch>={}.{}".format(*OLDEST)
# pip hides the environment's packages from a build with these.
ISOLATION = ("PYTHONPATH", "PYTHONNOUSERSITE")
LOCATE = "import importlib.util as u; print(u.find_spec('torch').origin)"


def find_torch() -> Path | None:
    """The `torch` package folder, unless the installer has yet to install a supported one."""
    if named := os.path.expanduser(os.environ.get("RSCCL_TORCH_DIR", "").strip()):
        if not _is_supported(Path(named)):
            sys.exit(f"RSCCL_TORCH_DIR is {named}, which is no package folder of {REQUIREMENT}")
        return Path(named).resolve()
    return next(filter(None, map(_torch_of, _target_pythons())), None)


def visible_torch() -> Path | None:
    """The torch that this process could import."""
    spec = importlib.util.find_spec("torch")
    return _folder_if_supported(spec.origin if spec else None)


def _target_pythons() -> list[str]:
    """No standard tells a backend where its wheel is going, so this looks at the installer."""
    installer = Path("/proc", str(os.getppid()))
    try:
        if (installer / "exe").resolve().name == "uv":
            return [_python_locked_by(installer)]
        program = _words(installer / "cmdline")[0]
        variables = dict(word.partition("=")[::2] for word in _words(installer / "environ"))
    except OSError:
        return [sys.executable]
    # pip runs the backend with the target's interpreter. Other installers make a temporary
    # environment, but are themselves run by the target's interpreter, as their own PATH found it.
    path = variables.get("PATH")
    python = shutil.which(program, path=path) if Path(program).name.startswith("python") else None
    return [sys.executable, python] if python else [sys.executable]


def _words(file: Path) -> list[str]:
    return os.fsdecode(file.read_bytes()).split("\0")


def _python_locked_by(uv: Path) -> str:
    """uv holds `.lock` open in the virtual environment that it changes, however that was chosen."""
    for descriptor in (uv / "fd").iterdir():
        try:
            file = descriptor.readlink()
        except OSError:
            continue
        if file.name == ".lock" and file.with_name("pyvenv.cfg").exists():
            return str(file.parent / "bin" / "python")
    # A system or conda environment: uv makes its temporary one from that interpreter.
    return str(getattr(sys, "_base_executable", sys.executable))


def _torch_of(python: str) -> Path | None:
    environment = {name: value for name, value in os.environ.items() if name not in ISOLATION}
    found = subprocess.run([python, "-c", LOCATE], env=environment, capture_output=True, text=True)
    return _folder_if_supported(found.stdout.splitlines()[-1] if found.returncode == 0 else None)


def _folder_if_supported(init_file: str | None) -> Path | None:
    return Path(init_file).parent if init_file and _is_supported(Path(init_file).parent) else None


def _is_supported(folder: Path) -> bool:
    file = folder / "version.py"
    version = file.is_file() and re.search(r"__version__ = ['\"](\d+)\.(\d+)", file.read_text())
    return bool(version and (int(version[1]), int(version[2])) >= OLDEST)
