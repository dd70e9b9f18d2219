"""A torchrun job on two hosts, each a network namespace with two ranks."""

import re

import pytest

from faults.namespaces import address, wire
from harness.commands import ROOT, python

PROGRAM = f"""
import runpy
import torch
import torch.distributed as dist

train = runpy.run_path({str(ROOT / "examples" / "train_ddp.py")!r})["main"]
destroy = dist.destroy_process_group

def describe_and_destroy():
    if dist.get_rank() == 0 and dist.get_backend() == "rsccl":
        print(dist.group.WORLD._get_backend(torch.device("cpu"))._describe())
    destroy()

dist.destroy_process_group = describe_and_destroy
train()
"""


def _torchrun(me, program, version, backend):
    launcher = [
        *("-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"),
        *(f"--node-rank={me.rank}", f"--master-addr={address(0, version)}"),
    ]
    training = [f"--backend={backend}", "--device=cpu", "--steps=25", "--batch=2"]
    # Gloo cannot find its interface on a host whose name does not resolve.
    env = {"GLOO_SOCKET_IFNAME": "eth0"} if backend == "gloo" else {}
    return python(*launcher, program, *training, env=env).stdout


def _losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_two_hosts_of_two_ranks_train_as_on_gloo(launch, tmp_path):
    program = tmp_path / "train.py"
    program.write_text(PROGRAM)
    hosts = launch(2, backend=None)
    wire(hosts)
    ours, gloos = (
        hosts.run(_torchrun, program, 4, name, timeout=400)[0] for name in ("rsccl", "gloo")
    )

    assert "rank 1: shared memory" in ours and f"ranks 2-3: TCP from {address(0, 4)}" in ours
    first, last = _losses(ours)
    assert last < first - 2
    assert [first, last] == pytest.approx(_losses(gloos), rel=1e-3)
