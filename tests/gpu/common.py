"""What the GPU's fault tests share."""

import time

import pytest
import torch
import torch.distributed as dist

from faults.common import set_timeout
from harness.rank import take_first_gpu

RAISE = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}
LONG_ENOUGH = 30
SETTINGS = {
    "kernel": {"RSCCL_ALGO": "two_shot"},
    "peer": {"RSCCL_LOCAL_TRANSPORT": "peer", "RSCCL_ALGO": "relay"},
    "host": {"RSCCL_LOCAL_TRANSPORT": "host"},
}


def warm_up(me, timeout=None):
    dist.all_reduce(me.tensor([1.0]))
    torch.cuda.synchronize()
    if timeout:
        set_timeout(me, timeout)


def started(launch, size=2, timeout=None, env=RAISE, path="nccl", **how):
    if path == "mailboxes":
        ranks = launch(size, env=env, **how)
        ranks.run(take_first_gpu)
    elif path == "tcp":
        ranks = launch(size, "cuda", env=env, hosts=range(size), **how)
    else:
        ranks = launch(size, "cuda", env={**env, **SETTINGS.get(path, {})}, **how)
    ranks.run(warm_up, timeout)
    return ranks


def failure(me):
    """The group's failure, once it is known."""
    backend, deadline = dist.group.WORLD._get_backend(me.device), time.monotonic() + LONG_ENOUGH
    while backend.get_error().name == "SUCCESS" and time.monotonic() < deadline:
        time.sleep(0.01)
    with pytest.raises(dist.DistBackendError) as raised:
        dist.all_reduce(me.tensor([1.0]))
    return str(raised.value)


def reduce_and_synchronize(me):
    dist.all_reduce(me.tensor([1.0]))
    torch.cuda.synchronize()
    return failure(me)


def shrink_and_reduce(me, lost):
    dist.shrink_group([lost])
    tensor = me.tensor([me.rank + 1.0])
    dist.all_reduce(tensor)
    return tensor.item()
