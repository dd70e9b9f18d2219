"""A timeout runs while someone waits, and a wait that gives up leaves a CPU call running."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from faults.common import all_reduce, barrier, caught, expect, set_timeout

STOP = 7


def _post(me):
    """Too long to be sent without its receive, so that a send stays pending too."""
    stop = torch.full((1 << 16,), float(me.rank))
    me.state["posted"] = stop, (dist.isend if me.rank == 2 else dist.irecv)(stop, 1, tag=STOP)


def _finish_posted(me):
    if me.rank == 1:
        dist.send(torch.full((1 << 16,), 5.0), 0, tag=STOP)
        dist.recv(stop := torch.empty(1 << 16), 2, tag=STOP)
    else:
        stop, work = me.state["posted"]
        work.wait()
    return stop.unique().item()


def test_a_posted_transfer_outlasts_the_timeout_quietly(launch, layout):
    ranks = launch(3, env=layout)
    ranks.run(set_timeout, 0.5)
    ranks.run(_post, on=[0, 2])
    time.sleep(1)
    ranks.run(set_timeout, 60)
    assert ranks.run(all_reduce) == [3] * 3
    assert [ranks.output(rank) for rank in range(3)] == [""] * 3
    assert ranks.run(_finish_posted) == [5, 2, 2]


def _wait_for_posted(me, by_future):
    work = me.state["posted"][1]
    work.get_future().wait() if by_future else work.wait()


@pytest.mark.parametrize("by_future", [False, True], ids=["wait", "future"])
def test_the_timeout_of_a_receive_runs_from_the_wait(launch, by_future):
    ranks = launch(2)
    ranks.run(set_timeout, 0.5)
    ranks.run(_post, on=[0])
    time.sleep(0.5)
    [outcome] = ranks.run(caught, _wait_for_posted, by_future, on=[0])
    assert "timed out on rank 0 after 500.0ms, waiting for rank 1." in outcome.message
    assert outcome.seconds >= 0.5


def test_a_rank_with_a_posted_receive_is_not_taken_to_be_waiting(launch):
    ranks = launch(2)
    ranks.run(_post, on=[0])
    ranks.run(set_timeout, 0.5)
    expect(ranks.run(caught, barrier, on=[1]), "waiting for rank 0.")


CALLS = {
    "all_reduce": lambda me, x: dist.all_reduce(x, async_op=True),
    "receive": lambda me, x: (dist.isend if me.rank else dist.irecv)(x, 1 - me.rank),
}


def _wait(me, call, seconds):
    x, work = me.cached(call, lambda: (x := torch.tensor([me.rank + 1.0]), CALLS[call](me, x)))
    work.wait(timedelta(seconds=seconds))
    return x.item()


def test_a_wait_that_ran_out_may_be_repeated(launch, layout):
    ranks = launch(2, env=layout)
    for call, right in ("all_reduce", 3), ("receive", 2):
        for _ in range(2):
            outcomes = ranks.run(caught, _wait, call, 0.3, on=[0])
            expect(outcomes, "after 300.0ms, waiting for rank 1.", "The call goes on")
        assert ranks.run(_wait, call, 60) == [right] * 2


def _monitored_barrier(me, wait_all_ranks):
    dist.monitored_barrier(timeout=timedelta(seconds=0.5), wait_all_ranks=wait_all_ranks)


@pytest.mark.parametrize(("wait_all_ranks", "late"), [(False, "Rank 2"), (True, "Ranks 2, 3, 4")])
def test_a_monitored_barrier_fails_in_gloos_words_too(launch, wait_all_ranks, late):
    first, second = launch(5).run(caught, _monitored_barrier, wait_all_ranks, on=[0, 1])
    expect([first], f"{late} failed to pass monitoredBarrier in 500 ms", "waiting for ranks 2-4.")
    expect([second], "Rank 1 successfully reached monitoredBarrier", "waiting for ranks 2-4.")
