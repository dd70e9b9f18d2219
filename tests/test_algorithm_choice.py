"""What can be known of the GPU algorithms without a GPU."""

import json
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rsccl
from harness.commands import python
from rsccl import _tune
from rsccl._extension import native


@pytest.mark.parametrize(("capability", "size"), [(75, 2), (100, 8)])
def test_every_kernel_compiles(capability, size):
    if torch.version.cuda is None:
        pytest.skip("this torch brings no NVRTC")
    assert native.compile_kernels(capability, size) > 0


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"algorithm": "tree"}, "use auto, nccl, ring, gather_sum, broadcast_sum, two_shot"),
        ({"algorithm": "int8"}, "lossy"),
        ({"algorithm": "ring", "deterministic": True}, "not deterministic"),
        ({"local_transport": "tcp"}, "local_transport=tcp is not valid; use one of auto, nccl, p"),
        ({"network_transport": "ib"}, "use one of auto, nccl, tcp"),
        ({"compression": "fp8"}, "use one of auto, lossless, off"),
    ],
)
def test_bad_options_are_refused(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        rsccl.Options(**options)


def _bad_variable(me):
    with pytest.raises(ValueError, match="RSCCL_ALGO=tree is not valid; use one of auto, nccl"):
        me.init()
    with (
        mock.patch.dict(os.environ, RSCCL_ALGO="", RSCCL_COMPRESSION="on"),
        pytest.raises(ValueError, match="RSCCL_COMPRESSION=on is not valid; use one of auto, loss"),
    ):
        rsccl.Options()


def test_a_bad_variable_lists_the_valid_values(launch):
    launch(1, backend=None, env={"RSCCL_ALGO": "tree"}).run(_bad_variable)


def _on_the_cpu(me):
    tensor = torch.ones(1)
    with pytest.raises(dist.DistBackendError, match="it is for CUDA tensors"):
        rsccl.Communicator.of().all_reduce(tensor, algo="ring")
    dist.all_reduce(tensor)
    return tensor.item()


def test_a_cpu_tensor_ignores_a_groups_kernel_and_refuses_a_calls(launch):
    assert launch(2, env={"RSCCL_ALGO": "ring"}).run(_on_the_cpu) == [2, 2]


def test_saving_a_table_keeps_those_of_other_hardware(tmp_path):
    path = tmp_path / "tuning.json"
    for hardware, mark in [("a", 1), ("b", 2), ("a", 3)]:
        _tune.save(path, {"hardware": hardware, "mark": mark})
    tables = [{"hardware": "b", "mark": 2}, {"hardware": "a", "mark": 3}]
    assert json.loads(path.read_text()) == {"version": 2, "tables": tables}


def test_tune_does_not_overwrite_a_file_that_it_cannot_read(tmp_path):
    path = tmp_path / "tuning.json"
    path.write_text('{"version": 3}')
    refused = python("-m", "rsccl", "tune", f"--output={path}", check=False)
    assert (refused.returncode, path.read_text()) == (1, '{"version": 3}')
    assert "its version is 3" in refused.stderr
