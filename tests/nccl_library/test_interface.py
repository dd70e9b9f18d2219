"""The library that stands in for NCCL, called from C, as far as that goes without a GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rsccl.nccl

HERE = Path(__file__).parent
LIBRARY = Path(rsccl.nccl.library_path())
NCCL = Path(torch.__file__).parents[1] / "nvidia/nccl"
REAL = NCCL / "lib/libnccl.so.2"
CASES = re.findall(r"CASE\((\w+), \d\)", (HERE / "on_stand_ins.c").read_text())
# All that nccl.h needs of CUDA.
RUNTIME = "#include <stddef.h>\ntypedef struct Stream* cudaStream_t;\ntypedef void* cudaEvent_t;\n"
# The engine requires these of NCCL, and no case gets to them.
UNUSED = ["ncclCommInitRankScalable", "ncclCommSplit", "ncclMemFree", "ncclCommDeregister"]

pytestmark = pytest.mark.skipif(not REAL.exists(), reason="this torch brings no NCCL and no nccl.h")


def run(*command, **variables):
    local = {"RSCCL_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    environment = {**os.environ, **local, **{name: str(it) for name, it in variables.items()}}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def symbols(library, which):
    return set(run("nm", "-D", "--format=just-symbols", which, library).split())


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nccl_library")
    (folder / "cuda_runtime.h").write_text(RUNTIME)
    (folder / "cuda_fp16.h").touch()

    def compile_to(name, source, *more):
        run("cc", f"-I{folder}", f"-I{NCCL}/include", HERE / source, "-o", folder / name, *more)
        return folder / name

    return compile_to


@pytest.fixture(scope="module")
def on_stand_ins(build, tmp_path_factory):
    """The program, with rsccl's library ahead of the stand-ins as `LD_PRELOAD` would put it."""
    sources = (HERE.parents[1] / "rust/gpu/src/sys").glob("*.rs")
    driver = {name for it in sources for name in re.findall(r"\bcu[A-Z]\w+", it.read_text())}
    rest = tmp_path_factory.mktemp("driver") / "rest.c"
    stub = "__attribute__((weak)) int {}(void) {{ return 0; }}\n"
    rest.write_text("".join(map(stub.format, [*driver, *UNUSED])))
    shared = ["-shared", "-fPIC", "-Wl,-soname,libnccl.so.2"]
    stand_ins = build("libnccl.so.2", "stand_ins.c", rest, *shared)
    stand_ins.with_name("libcuda.so.1").symlink_to(stand_ins)
    return build("on_stand_ins", "on_stand_ins.c", LIBRARY, stand_ins)


@pytest.mark.parametrize("case", CASES)
def test_ranks_on_stand_ins(on_stand_ins, case, tmp_path):
    path = f"{on_stand_ins.parent}:{LIBRARY.parent}"
    # torchrun sets the last, and it must not end a process whose peer has died.
    settings = {"RSCCL_LOCAL_TRANSPORT": "nccl", "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1}
    run(on_stand_ins, case, LD_LIBRARY_PATH=path, RSCCL_TRACE_DIR=tmp_path, **settings)


@pytest.mark.parametrize("way", ["linked", "preloaded", "under NCCL's name"])
def test_beside_the_real_nccl(build, way, tmp_path):
    program = build("without_gpu", "without_gpu.c", LIBRARY if way == "linked" else REAL, "-ldl")
    if way == "under NCCL's name":
        (tmp_path / REAL.name).symlink_to(LIBRARY)
    preload = LIBRARY if way == "preloaded" else ""
    path = f"{tmp_path}:{LIBRARY.parent}:{REAL.parent}"
    run(program, REAL, LD_LIBRARY_PATH=path, LD_PRELOAD=preload)


def test_it_has_every_function_of_the_header_and_needs_only_the_c_library():
    declared = set(re.findall(r"\bp(nccl[A-Z]\w+)\(", (NCCL / "include/nccl.h").read_text()))
    of_torch = symbols(Path(torch.__file__).with_name("lib") / "libtorch_cuda.so", "-u")
    wanted = declared | {name for name in of_torch if name.startswith("nccl")}
    assert len(wanted) > 40 and wanted - symbols(LIBRARY, "--defined-only") == set()
    unversioned = {name for name in symbols(LIBRARY, "-u") if not re.search("@(GLIBC|GCC)_", name)}
    assert not [name for name in unversioned if re.match("_?Py|_Z|cu|nccl", name)]


def test_preloaded_into_a_process_that_uses_the_backend():
    program = f"""
import ctypes, torch, torch.distributed as dist
from rsccl import _native
dist.init_process_group("rsccl", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1))
assert _native.nccl_version() == torch.cuda.nccl.version()
assert b"rsccl/1" in torch.cuda.nccl.unique_id()
assert b"rsccl/1" not in _native.nccl_unique_id()
assert {str(REAL)!r} in open("/proc/self/maps").read()
"""
    run(sys.executable, "-c", program, LD_PRELOAD=LIBRARY)
