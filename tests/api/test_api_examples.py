"""The programs in examples/api, each of which checks its own result."""

import runpy

import pytest

from harness.commands import ROOT


def run_example(me, name):
    runpy.run_path(str(ROOT / "examples" / "api" / f"{name}.py"), run_name="__main__")


def test_communicator(ranks):
    ranks(3, backend=None).run(run_example, "communicator")


@pytest.mark.gpu
def test_nccl_handle(nccl_ranks):
    nccl_ranks.run(run_example, "nccl_handle", timeout=40)


@pytest.mark.gpu
def test_symmetric_memory(symmetric_ranks):
    symmetric_ranks("CUDA").run(run_example, "symmetric_memory", timeout=40)


@pytest.mark.gpu
def test_symmetric_heap(pes):
    pes.run(run_example, "symmetric_heap", timeout=40)


@pytest.mark.gpu
def test_local_group(ranks):
    ranks(1, "cuda", None).run(run_example, "local_group", timeout=40)
