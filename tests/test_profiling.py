"""Operations show in torch.profiler and in NVTX, with their sizes."""

import contextlib
import re
import subprocess
from unittest import mock

import pytest
import torch
import torch.distributed as dist

# The least that NVTX accepts as a tool. It prints each range that is pushed.
NVTX_TOOL = r"""
#include <cstdio>
enum { kCallbacks = 1, kCoreModule = 1, kRangePushA = 9 };
struct Callbacks { size_t size; int (*functions)(int module, void**** table, unsigned* count); };
static int push(const char* name) { dprintf(1, "range %s\n", name); return 0; }
extern "C" int InitializeInjectionNvtx2(const Callbacks* (*exported)(unsigned)) {
  void*** table;
  unsigned count;
  exported(kCallbacks)->functions(kCoreModule, &table, &count);
  *table[kRangePushA] = reinterpret_cast<void*>(push);
  return 1;
}
"""


def _communicate(me):
    dist.all_reduce(torch.ones(3, 5, device=me.device))
    dist.broadcast(torch.ones(7, device=me.device), 0, async_op=True).wait()


def _profile(me):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        _communicate(me)
    return [(e.name, e.input_shapes) for e in profile.events() if e.name.startswith("rsccl:")]


def test_the_profiler(ranks, device):
    for events in ranks(2, device).run(_profile):
        assert events == [("rsccl:all_reduce", [[3, 5]]), ("rsccl:broadcast", [[7]])]


def _emit_nvtx(me):
    with contextlib.ExitStack() as stack:
        if me.device.type == "cpu":  # NVTX needs no GPU, but emit_nvtx waits for one.
            stack.enter_context(mock.patch("torch.cuda.synchronize"))
        stack.enter_context(torch.autograd.profiler.emit_nvtx(record_shapes=True))
        _communicate(me)


@pytest.mark.skipif(not torch.version.cuda, reason="only CUDA builds of torch have NVTX")
def test_nvtx(launch, device, tmp_path):
    tool = tmp_path / "tool.so"
    compiler = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tool]
    subprocess.run(compiler, input=NVTX_TOOL, text=True, check=True)
    alone = launch(1, device, env={"NVTX_INJECTION64_PATH": str(tool)})
    alone.run(_emit_nvtx)
    ranges = re.findall(r"range (rsccl:\w+).*? sizes = (\[.*?\]\])", alone.output(0))
    assert ranges == [("rsccl:all_reduce", "[[3, 5]]"), ("rsccl:broadcast", "[[7]]")]
