"""Torch's own distributed tests, under the name "rsccl" and under the names that it can serve."""

import pytest
import torch

from rsccl import _launcher
from torch_suite import names, run_test

EXCEPTED = {
    "test_ddp_logging_data_cpu": "it expects gloo's threads, and torch logs a plugin as 'custom'",
    "test_nccl_high_priority_stream": "it builds torch's ProcessGroupNCCL itself, on a fixed port",
}
NEED_TWO_GPUS = dict.fromkeys(
    [
        "test_ddp_device",
        "test_ddp_hook_parity_allreduce_process_group",
        "test_ddp_logging_data_gpu",
    ],
    "it expects rank 1 to be on GPU 1",
)

# A skip is no failure, so a run of all of a device's tests must pass as many as these torches did.
PASSED = {"cpu": {"2.11": 156, "2.16": 156}, "cuda": {"2.11": 218, "2.16": 216}}
BACKENDS = {"cpu": ["rsccl", "gloo"], "cuda": ["rsccl", "nccl"]}


def _floor(device):
    known = PASSED[device]
    fewest = known.get(".".join(torch.__version__.split(".")[:2]), min(known.values()))
    return pytest.mark.at_least(fewest, of=len(names()[device]) * len(BACKENDS[device]))


def _run(ranks, device, backend, name, folder):
    if reason := EXCEPTED.get(name):
        pytest.skip(reason)
    for part in ("barrier", "test_dir"):
        (folder / part).mkdir()
    env = {"BACKEND": backend, "RSCCL_REPLACE": "" if backend == "rsccl" else backend}
    ranks(2, device, None, env=env).run(run_test, name, folder, timeout=60)


@_floor("cpu")
@pytest.mark.parametrize("name", names()["cpu"])
@pytest.mark.parametrize("backend", BACKENDS["cpu"])
def test_cpu(ranks, backend, name, tmp_path):
    _run(ranks, "cpu", backend, name, tmp_path)


@pytest.mark.gpu_suite
@_floor("cuda")
@pytest.mark.parametrize("name", names()["cuda"])
@pytest.mark.parametrize("backend", BACKENDS["cuda"])
def test_cuda(ranks, backend, name, tmp_path):
    if name in NEED_TWO_GPUS and _launcher.gpu_count() < 2:
        pytest.skip(NEED_TWO_GPUS[name])
    is_rewritten_nccl = backend == "nccl" and torch.__version__ >= "2.16"
    if is_rewritten_nccl and name == "test_ddp_profiling_torch_profiler":
        pytest.skip("it expects 'all_reduce' in a trace, where rsccl keeps the name 'allreduce'")
    _run(ranks, "cuda", backend, name, tmp_path)
