"""Through real installers, the build finds the torch of the environment that it is built for."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from harness.commands import ROOT

PYPROJECT = """
[build-system]
requires = []
build-backend = "rsccl_build"
backend-path = ["."]
"""
# Stands in for maturin, and ends the installation before anything is downloaded or compiled.
MATURIN = """
import os, sys
build_sdist = get_requires_for_build_sdist = None
prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel = None

def get_requires_for_build_wheel(settings):
    from target_torch import find_torch
    sys.exit(f"FOUND {find_torch()}")
"""


def _environment(folder, version):
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (site / "pip").symlink_to(Path(pytest.importorskip("pip").__file__).parent)
    if version is None:
        return None
    (site / "torch").mkdir()
    (site / "torch" / "__init__.py").write_text("raise ImportError('too slow to import')")
    (site / "torch" / "version.py").write_text(f"__version__ = '{version}'\n")
    return site / "torch"


def _install(tmp_path, installer, **variables):
    source = shutil.copytree(ROOT / "build_backend", tmp_path / "source")
    (source / "pyproject.toml").write_text(PYPROJECT)
    (source / "maturin.py").write_text(MATURIN)
    python = tmp_path / "target" / "bin" / "python"
    if installer == "uv":
        uv = pytest.importorskip("uv", reason="needs uv").find_uv_bin()
        command = [uv, "pip", "install", "--no-cache", "--python", python]
    else:
        command = ["python", "-m", *installer.split()]
    environment = {"PATH": f"{python.parent}:{os.environ['PATH']}", "COLUMNS": "500", **variables}
    return subprocess.run(
        [*command, "--no-index", source], env=environment, capture_output=True, text=True
    ).stderr


@pytest.mark.parametrize(
    ("installer", "version", "kept"),
    [
        ("pip install", "2.11.0+cu130", True),
        ("pip install", "2.9.1", False),
        ("pip install", None, False),
        ("pip install --use-feature=venv-isolation", "2.16.0", True),
        ("uv", "3.0.0a0+git1234", True),
        ("uv", None, False),
    ],
)
def test_a_supported_torch_is_found_despite_isolation(tmp_path, installer, version, kept):
    torch = _environment(tmp_path / "target", version)
    output = _install(tmp_path, installer)
    assert re.findall(r"FOUND (\S+)", output) == [str(torch if kept else None)], output


def test_a_named_torch_wins(tmp_path):
    _environment(tmp_path / "target", "2.11.0")
    other = _environment(tmp_path / "other", "2.16.0")
    assert f"FOUND {other}" in _install(tmp_path, "uv", RSCCL_TORCH_DIR=str(other))


def test_a_named_folder_must_hold_torch(tmp_path):
    _environment(tmp_path / "target", "2.11.0")
    output = _install(tmp_path, "uv", RSCCL_TORCH_DIR=sys.prefix)
    assert "no package folder of torch>=2.11" in output


@pytest.mark.skipif(not shutil.which("cargo"), reason="needs Rust")
def test_the_two_libraries_share_one_build_of_the_engine():
    def crates(package):
        command = ["cargo", "tree", "-p", package, "-e=no-dev", "--prefix=none", "-f={p} {f}"]
        lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
        return {line.removesuffix(" (*)") for line in lines[1:]}

    assert crates("rsccl-nccl") - crates("rsccl-bridge") == set()
