"""Operations show in torch.profiler and in NVTX, with their sizes."""

import contextlib
import json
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


def _described_calls(me, folder):
    path = folder / f"{me.rank}.json"
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_gather_into_tensor(me.tensor([0.0] * 6), me.tensor([1.0] * 3))
        dist.all_reduce(me.tensor([1] * 7), async_op=True).wait()
    profile.export_chrome_trace(str(path))
    events = json.loads(path.read_text())["traceEvents"]
    return [event["args"] for event in events if event["name"] == "record_param_comms"]


def test_a_trace_gives_each_calls_group_and_sizes(ranks, device, tmp_path):
    fields = ["Collective name", "In msg nelems", "Out msg nelems", "dtype", "Process Group Ranks"]
    for gather, total, wait in ranks(2, device).run(_described_calls, tmp_path):
        assert [gather[field] for field in fields] == ["all_gather", 3, 6, "Float", "[0, 1]"]
        assert [total[field] for field in fields] == ["allreduce", 7, 7, "Long", "[0, 1]"]
        assert (total["Process Group Description"], wait[fields[0]]) == ("default_pg", "wait")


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


def _calls_in_torchs_recorder(me):
    dist.all_reduce(me.tensor([1.0]))
    dump = torch._C._distributed_c10d._dump_fr_trace_json(backend="rsccl")
    return len(json.loads(dump).get("entries", []))


@pytest.mark.skipif(
    not hasattr(dist.distributed_c10d, "FlightRecorderHook"), reason="this torch records no plugin"
)
@pytest.mark.parametrize(("env", "calls"), [({}, 0), ({"TORCH_FR_BUFFER_SIZE": "10"}, 1)])
def test_torchs_flight_recorder_runs_only_when_asked_for(launch, env, calls):
    assert launch(2, env=env).run(_calls_in_torchs_recorder) == [calls, calls]
