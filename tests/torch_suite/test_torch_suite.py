"""Torch's own distributed tests, under the name "rsccl" and under the names that it can serve."""

import re
import tempfile
from pathlib import Path

import pytest

from harness import RankFailure
from torch_suite import names, run_test

EXCEPTED = {
    "test_ddp_logging_data_cpu": "it expects gloo's threads, and torch logs a plugin as 'custom'",
}
# These expect gloo's words. They run unchanged, except that they expect rsccl's.
REWORDED = dict.fromkeys(
    [
        "test_barrier_timeout_full_group",
        "test_monitored_barrier_gloo",
        "test_monitored_barrier_gloo_rank_0_timeout",
        "test_monitored_barrier_gloo_subgroup",
    ],
    r"barrier\(\) #\d+ timed out on rank 0 .* waiting for rank 1",
)


def _run(ranks, device, backend, name, replace, message=None):
    env = {"BACKEND": backend, "RSCCL_REPLACE": backend if replace else ""}
    with tempfile.TemporaryDirectory() as folder:
        for part in ("barrier", "test_dir"):
            Path(folder, part).mkdir()
        ranks(2, device, None, env=env).run(run_test, name, Path(folder), message, timeout=60)


def _run_on_rsccl(ranks, device, backend, name):
    if reason := EXCEPTED.get(name):
        pytest.skip(reason)
    _run(ranks, device, backend, name, replace=backend != "rsccl", message=REWORDED.get(name))


@pytest.mark.parametrize("name", names()["cpu"])
@pytest.mark.parametrize("backend", ["rsccl", "gloo"])
def test_cpu(ranks, backend, name):
    _run_on_rsccl(ranks, "cpu", backend, name)


def _cause(failure):
    return re.search(r"\w*Error: .{0,100}|did not answer|died|$", str(failure))[0]


@pytest.mark.gpu_suite
@pytest.mark.parametrize("name", names()["cuda"])
@pytest.mark.parametrize("backend", ["rsccl", "nccl"])
def test_cuda(ranks, backend, name):
    """Some tests need GPUs that really differ, so a failure counts unless torch's backend fails."""
    try:
        _run_on_rsccl(ranks, "cuda", backend, name)
    except RankFailure as ours:
        for reference in ("nccl", "gloo"):
            try:
                _run(ranks, "cuda", reference, name, replace=False)
                break
            except pytest.skip.Exception:
                continue
            except RankFailure as theirs:
                causes = f"{_cause(theirs)}; rsccl: {_cause(ours)}"
                pytest.skip(f"{reference} fails it too on this machine: {causes}")
        raise
