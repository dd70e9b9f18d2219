"""Interrupts, aborts, forks, and ranks that leave."""

import atexit
import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

from faults.common import (
    PROMPT,
    all_reduce,
    barrier,
    caught,
    during_the_next_wait,
    excess,
    expect,
    holdings,
    new_group,
    press_ctrl_c,
    wait_of_all_reduce,
)
from harness import rank as inside

WAITS = {
    "blocking": lambda tensor: wait_of_all_reduce(tensor, is_async=False),
    "async": lambda tensor: wait_of_all_reduce(tensor, is_async=True),
    "recv": lambda tensor: dist.irecv(tensor, 1).wait,
}


def _interrupted(me, kind):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    wait = WAITS[kind](torch.ones(4))
    during_the_next_wait(press_ctrl_c)
    wait()


def _receive_from(me, rank):
    dist.recv(torch.empty(4), rank)


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait_and_peers_learn_who_it_was(launch, layout, wait):
    ranks = launch(2, env=layout)
    [outcome] = ranks.run(caught, _interrupted, wait, on=[0])
    assert outcome.type is KeyboardInterrupt and outcome.seconds < PROMPT, outcome
    # A collective could meet the one that rank 0 had begun, ahead of the news.
    expect(ranks.run(caught, _receive_from, 0, on=[1]), "rank 0 was interrupted")


def _end_with_work_pending(me, end):
    work = dist.all_reduce(torch.ones(4), async_op=True)
    waited = []
    waiter = threading.Thread(target=lambda: waited.append(caught(me, lambda me: work.wait())))
    waiter.start()
    time.sleep(0.1)
    dist.group.WORLD.abort() if end == "abort" else dist.destroy_process_group()
    waiter.join(PROMPT)
    return waited[0]


@pytest.mark.parametrize("end", ["abort", "destroy"])
def test_ending_a_group_releases_its_waiters_and_its_peers(launch, layout, end):
    ranks = launch(3, env=layout)
    ranks.start(caught, all_reduce, on=[0])
    expect(ranks.run(_end_with_work_pending, end, on=[1]), end)
    expect(ranks.results(on=[0]), "rank 1")


def _abort(me, key):
    me.state[key].abort()


def test_an_abort_in_a_subgroup_names_the_global_rank(launch):
    ranks = launch(3)
    ranks.run(new_group, "pair", [1, 2])
    ranks.run(_abort, "pair", on=[1])
    expect(ranks.run(caught, all_reduce, 4, "pair", on=[1, 2]), "rank 0 (global rank 1) aborted")


def _call_in_a_forked_child(me):
    child = os.fork()
    if child == 0:
        outcome = caught(me, all_reduce)
        dist.destroy_process_group()
        os._exit(0 if outcome and "forked" in outcome.message else 1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_forked_child_gets_an_error_and_its_parent_goes_on(launch, layout):
    ranks = launch(2, env=layout)
    ranks.run(all_reduce)
    assert ranks.run(_call_in_a_forked_child, timeout=PROMPT) == [0, 0]
    time.sleep(0.3)
    assert ranks.run(all_reduce) == [2, 2]


def _make_a_group_in_a_forked_child(me):
    wrapped = dist.monitored_barrier
    if (child := os.fork()) == 0:
        dist.destroy_process_group()
        me.init(store=dist.HashStore(), rank=0, world_size=1)
        os._exit(0 if dist.monitored_barrier is wrapped else 1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_forked_childs_own_group_does_not_wrap_torchs_functions_again(launch):
    assert launch(1).run(_make_a_group_in_a_forked_child, timeout=PROMPT) == [0]


def _send_and_go(me):
    if me.rank == 0:
        dist.send(torch.full((4,), 5.0), 1)
        dist.destroy_process_group()
        return None
    time.sleep(0.5)
    dist.recv(tensor := torch.empty(4), 0)
    return tensor[0].item()


def test_a_rank_may_leave_before_its_peer_is_done(launch, layout):
    assert launch(2, env=layout).run(_send_and_go) == [None, 5]


@pytest.mark.parametrize("call", [(all_reduce,), (_receive_from, 2)], ids=["sum", "receive"])
def test_waiting_for_a_rank_that_has_left_fails_promptly(launch, layout, call):
    ranks = launch(3, env=layout)
    ranks.run(barrier)
    ranks.run(inside.destroy, on=[2])
    expect(ranks.run(caught, *call, on=[0, 1]), "rank 2, ", "left (", "after barrier() #1")


def test_a_rank_that_leaves_after_a_failure_elsewhere_says_so(launch):
    ranks = launch(3)
    ranks.run(new_group, "near", [0, 1])
    ranks.run(new_group, "far", [1, 2])
    os.kill(ranks.pids[2], signal.SIGKILL)
    expect(ranks.run(caught, all_reduce, 4, "far", on=[1]), "died")
    ranks.run(inside.destroy, on=[1])
    outcomes = ranks.run(caught, all_reduce, 4, "near", on=[0])
    expect(outcomes, "rank 1, ", "left (", f"pid {ranks.pids[2]} on ", "died")


def _finish_late(me):
    all_reduce(me)
    if me.rank == 1:
        atexit.register(time.sleep, 1)


@pytest.mark.parametrize("fresh", [False, True])
def test_exit_without_destroy_is_quiet(launch, layout, traces, fresh):
    ranks = launch(2, env=layout, fresh=fresh)
    ranks.run(_finish_late)
    assert ranks.leave(destroy=False) == [0, 0]
    assert [ranks.output(rank) for rank in range(2)] == ["", ""]
    assert not traces.exists()


def _leave_callbacks_behind(me):
    # A thread that wants the GIL then gets it only once Python is shutting down.
    sys.setswitchinterval(10)
    for _ in range(20):
        work = dist.all_reduce(torch.ones(100_000), async_op=True)
        work.get_future().add_done_callback(lambda future: None)
    dist.irecv(torch.empty(4), 1 - me.rank).get_future().add_done_callback(lambda future: None)


def test_exit_with_work_and_callbacks_pending_does_not_abort(launch, layout):
    ranks = launch(2, env=layout, fresh=True)
    ranks.run(_leave_callbacks_behind)
    assert ranks.leave(destroy=False) == [0, 0]


def _make_and_use(me):
    me.state["baseline"] = holdings(me)
    me.init()
    all_reduce(me, 1_000_000)
    dist.all_reduce(torch.ones(4), async_op=True).wait()
    dist.barrier()


def _call_and_destroy(me, fails):
    outcome = caught(me, all_reduce, 4 + (me.rank if fails else 0))
    dist.destroy_process_group()
    return outcome is not None, excess(me, me.state["baseline"])


@pytest.mark.parametrize("fails", [False, True])
def test_a_destroyed_group_gives_everything_back(launch, layout, fails):
    ranks = launch(3, backend=None, env=layout)
    # Two steps, because the failure would also end a barrier that a slow rank is still in.
    ranks.run(_make_and_use)
    assert ranks.run(_call_and_destroy, fails) == [(fails, {})] * 3
