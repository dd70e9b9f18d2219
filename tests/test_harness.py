"""A harness that lost a failure would make every other test worthless."""

import os
import signal
import time

import pytest
import torch.distributed as dist

from harness import RankFailure


def _sum_of_ranks(me):
    total = me.tensor(me.rank)
    dist.all_reduce(total)
    return total.item()


def _init_and_sum(me):
    me.init("gloo")
    return _sum_of_ranks(me)


def _misbehave_on_rank_one(me, how):
    if me.rank == 1:
        {"raise": lambda: 1 / 0, "die": lambda: os._exit(3), "hang": lambda: time.sleep(60)}[how]()


def _variable(me, name):
    return os.environ[name]


@pytest.mark.parametrize(
    ("how", "account"),
    [
        ("raise", "rank 1 raised.*ZeroDivisionError"),
        ("die", "rank 1 died.*exit code 3"),
        ("hang", "rank 1 did not answer.*_misbehave_on_rank_one"),
    ],
)
def test_a_failure_is_reported_and_the_pool_restarts(ranks, how, account):
    pool = ranks(2, backend="gloo")
    assert pool.run(_sum_of_ranks) == [1, 1]
    assert ranks(2, backend="gloo") is pool
    with pytest.raises(RankFailure, match=f"(?s){account}"):
        pool.run(_misbehave_on_rank_one, how, timeout=1 if how == "hang" else 60)
    assert ranks(2, backend="gloo").run(_sum_of_ranks) == [1, 1]


def test_ranks_without_a_group_start_each_test_without_one(ranks):
    for _ in range(2):
        assert ranks(3, backend=None).run(_init_and_sum) == [3, 3, 3]


def test_one_off_ranks_have_their_own_environment_and_pids(launch):
    started = launch(2, backend=None, env=lambda rank: {"COLOUR": f"shade {rank}"})
    assert started.run(_variable, "COLOUR") == ["shade 0", "shade 1"]
    os.kill(started.pids[0], signal.SIGKILL)
    assert started.exit_code(0) == -signal.SIGKILL
    assert started.run(_variable, "RANK", on=[1]) == ["1"]
