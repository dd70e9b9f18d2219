import os
import signal
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from faults.common import all_reduce, barrier, caught, expect, new_group, set_timeout

CALL = "all_reduce(4 x float32, SUM) #2 timed out on rank "


def _all_reduce_twice(me):
    """The first call may succeed, with what the peers sent before they gave up."""
    all_reduce(me)
    all_reduce(me)


def test_a_rank_that_never_calls_is_named_with_its_last_operation(launch, layout):
    ranks = launch(4, env=layout)
    ranks.run(barrier)
    ranks.run(set_timeout, 1)
    outcomes = ranks.run(caught, all_reduce, on=[0, 2, 3])
    culprit = f"rank 1, pid {ranks.pids[1]} on "
    phrases = [
        CALL,
        "waiting for rank 1.",
        culprit,
        "is alive; its last operation here was barrier",
    ]
    expect(outcomes, *phrases)
    assert max(outcome.seconds for outcome in outcomes) >= 1
    expect(ranks.run(caught, _all_reduce_twice, on=[1]), *phrases)


def test_a_stopped_rank_is_named_and_hears_of_it_on_waking(launch, layout):
    ranks = launch(3, env=layout)
    ranks.run(barrier)
    ranks.run(set_timeout, 1)
    os.kill(ranks.pids[0], signal.SIGSTOP)
    phrases = [CALL, "waiting for rank 0.", "is stopped (", "last known operation was barrier() #1"]
    expect(ranks.run(caught, all_reduce, on=[1, 2]), *phrases)
    os.kill(ranks.pids[0], signal.SIGCONT)
    expect(ranks.run(caught, _all_reduce_twice, on=[0]), *phrases)


def test_a_slow_rank_earns_one_warning_and_is_not_declared_dead(launch, layout):
    ranks = launch(2, env=layout)
    ranks.run(set_timeout, 6)
    os.kill(ranks.pids[1], signal.SIGSTOP)
    ranks.start(all_reduce)
    deadline = time.monotonic() + 5
    while "WARN" not in ranks.output(0) and time.monotonic() < deadline:
        time.sleep(0.05)
    os.kill(ranks.pids[1], signal.SIGCONT)
    assert ranks.results() == [2, 2]
    assert ranks.run(all_reduce) == [2, 2]
    assert ranks.output(0).count("of its 6.0s on rank 0, waiting for rank 1.") == 1


def test_the_cause_is_followed_into_another_group(launch):
    ranks = launch(3)
    ranks.run(new_group, "near", [0, 1])
    ranks.run(new_group, "far", [1, 2])
    ranks.run(set_timeout, 1, "near", on=[0])
    os.kill(ranks.pids[2], signal.SIGSTOP)
    ranks.start(caught, all_reduce, 8, "far", on=[1])
    expect(
        ranks.run(caught, all_reduce, 4, "near", on=[0]),
        "group 1: all_reduce(4 x float32, SUM) #1 timed out on rank 0",
        "in group 2, in all_reduce(8 x float32, SUM) #1",
        f"rank 1 (global rank 2), pid {ranks.pids[2]} on ",
        "is stopped",
    )


def _use_groups_in_opposite_orders(me):
    all_reduce(me, group="other" if me.rank else None)


def test_groups_that_wait_for_each_other_are_both_named(launch):
    ranks = launch(2)
    ranks.run(new_group, "other", [0, 1])
    ranks.run(set_timeout, 1)
    ranks.start(caught, _use_groups_in_opposite_orders)
    expect(ranks.results(on=[0]), "group 0: ", "waiting for rank 1.", "in group 1, in all_reduce")


def _receive_from_the_stage_before(me):
    dist.recv(torch.empty(4), me.rank - 1)


def test_a_pipeline_blames_the_stage_that_is_not_waiting(launch, layout):
    ranks = launch(4, env=layout)
    ranks.run(set_timeout, 1.5, on=[3])
    outcomes = ranks.run(caught, _receive_from_the_stage_before, on=[1, 2, 3])
    expect(outcomes, "waiting for rank 2; the hold-up starts at rank 0.")


def _wait_briefly(me):
    dist.all_reduce(torch.ones(4), async_op=True).wait(timedelta(seconds=0.5))


def test_the_timeout_of_a_wait_names_the_rank_too(launch):
    expect(launch(2).run(caught, _wait_briefly, on=[1]), "after 500.0ms, waiting for rank 0.")
