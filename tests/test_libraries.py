"""Which driver and which NVRTC the engine loads, among stand-ins that only say who they are."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rsccl import _native

# Importing the package would import torch, and load the real libraries.
WITH_THE_ENGINE = f"""
import ctypes, importlib.util, sys
for library in sys.argv[2:]:
    ctypes.CDLL(library)
spec = importlib.util.spec_from_file_location("rsccl._native", {_native.__file__!r})
native = importlib.util.module_from_spec(spec)
spec.loader.exec_module(native)
try:
    exec(sys.argv[1])
except RuntimeError as error:
    print(error, file=sys.stderr)
"""
NVRTC = """
int nvrtcVersion(int* major, int* minor) { return 0; }
int nvrtcCreateProgram() { return 0; }
int nvrtcDestroyProgram() { return 0; }
int nvrtcCompileProgram() { return 1; }
int nvrtcGetProgramLogSize(void* program, unsigned long* size) { *size = 8; return 0; }
int nvrtcGetProgramLog(void* program, char* log) { __builtin_memcpy(log, "NVRTC %d", 8); return 0; }
"""
STUB_LIBRARY, NO_DEVICE = 34, 100


def build(folder, name, source):
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-xc", "-", "-o", folder / name]
    subprocess.run(command, input=source, text=True, check=True)
    return folder / name


def errors_of(statement, folder, *loaded):
    command = [sys.executable, "-S", "-c", WITH_THE_ENGINE, statement, *loaded]
    environment = {**os.environ, "LD_LIBRARY_PATH": str(folder), "RSCCL_LOG": "warn"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.parametrize("major", [12, 13])
def test_nvrtc_is_of_torchs_cuda(tmp_path, major):
    both = [build(tmp_path, f"libnvrtc.so.{each}", NVRTC % each) for each in (13, 12)]
    runtime = f"int cudaRuntimeGetVersion(int* version) {{ *version = {major}080; return 0; }}"
    its_torch = build(tmp_path, "libtorch_cuda.so", runtime)
    said = errors_of("native.compile_kernels(90, 2)", tmp_path, *both, its_torch)
    assert f"NVRTC {major}" in said


def test_the_driver_is_not_the_linkers_stub(tmp_path):
    nccl = Path(torch.__file__).parents[1] / "nvidia/nccl/lib/libnccl.so.2"
    if not nccl.exists():
        pytest.skip("this torch brings no NCCL, which the engine loads before the driver")
    for name, status in [("libcuda.so", STUB_LIBRARY), ("libcuda.so.1", NO_DEVICE)]:
        build(tmp_path, name, f"int cuInit(unsigned flags) {{ return {status}; }}")
    allocate = "ctypes.CFUNCTYPE(*[ctypes.c_size_t] * 4)(native.allocator_functions()[0])(8, 0, 0)"
    assert "CUDA_ERROR_NO_DEVICE" in errors_of(allocate, tmp_path, nccl)
