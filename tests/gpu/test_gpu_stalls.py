"""Ranks that are late for a call on the GPU."""

import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from faults.common import caught, eventually, expect, new_group, set_timeout, still_holds
from gpu.common import LONG_ENOUGH, started

pytestmark = pytest.mark.gpu


def _sum_of_ones(me, count=4, group=None):
    tensor = torch.ones(count, device=me.device)
    work = dist.all_reduce(tensor, group=me.state[group] if group else None, async_op=True)
    work.wait(timedelta(seconds=2 * LONG_ENOUGH))
    return tensor[0].item()


def test_a_slow_rank_earns_one_warning_and_is_not_declared_dead(launch, path):
    ranks = started(launch, timeout=10, path=path)
    ranks.start(_sum_of_ones, on=[0])
    eventually(lambda: "WARN" in ranks.output(0))
    ranks.start(_sum_of_ones, on=[1])
    assert ranks.results() == [2, 2]
    assert ranks.run(_sum_of_ones) == [2, 2]
    assert ranks.output(0).count("of its 10.0s on rank 0, waiting for rank 1.") == 1


def test_the_cause_is_followed_into_another_group(launch):
    ranks = started(launch, 3)
    for name, members in ("near", [0, 1]), ("far", [1, 2]):
        ranks.run(new_group, name, members)
        ranks.run(_sum_of_ones, 4, name, on=members)
    ranks.run(set_timeout, 2, "near", on=[0])
    os.kill(ranks.pids[2], signal.SIGSTOP)
    ranks.start(caught, _sum_of_ones, 8, "far", on=[1])
    expect(
        ranks.run(caught, _sum_of_ones, 4, "near", on=[0]),
        "waiting for rank 1",
        "in group 2, in GPU all_reduce(8 x float32, SUM) #2",
        f"rank 1 (global rank 2), pid {ranks.pids[2]} on ",
        "is stopped",
        within=LONG_ENOUGH,
    )


def _fail_and_refill(me, count):
    tensor = me.state["tensor"] = torch.ones(count, device=me.device)
    with pytest.raises(dist.DistBackendError, match="timed out"):
        dist.all_reduce(tensor, async_op=True).wait(timedelta(seconds=LONG_ENOUGH))
    tensor.fill_(7)
    torch.cuda.synchronize()


def test_a_failed_call_never_writes_its_tensor_again(launch, path):
    ranks, count = started(launch, timeout=2, path=path), 4_000_000
    os.kill(ranks.pids[1], signal.SIGSTOP)
    ranks.start(caught, _sum_of_ones, count, on=[1])
    ranks.run(_fail_and_refill, count, on=[0])
    os.kill(ranks.pids[1], signal.SIGCONT)
    expect(ranks.results(on=[1]), "timed out", within=LONG_ENOUGH)
    assert ranks.run(still_holds, 7, on=[0]) == [True]
