"""Futures' callbacks run in one order on all ranks, however long each takes."""

import contextlib
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

from harness.checks import same

# Far longer than a callback usually takes.
SLOW = 0.3


def _future(me, group=None):
    return dist.all_reduce(me.tensor([0.0]), group=group, async_op=True).get_future()


def _sum_of(me, value, delay=0, group=None):
    def callback(_):
        time.sleep(delay if me.rank == 0 else 0)
        dist.all_reduce(total := me.tensor([value]), group=group)
        return total.item()

    return callback


def _late(me):
    """Rank 0's futures are then pending when it adds its callbacks."""
    time.sleep(0.05 * me.rank)


@contextlib.contextmanager
def _held(me):
    """On both ranks, no future that is asked for in the block completes before its end."""
    may_end = threading.Event()
    for holder in range(2):
        if me.rank == holder:
            _future(me).then(lambda _: may_end.wait(20))
            dist.send(me.tensor([0]), 1 - holder)
        else:
            dist.recv(me.tensor([0]), holder)
            dist.all_reduce(me.tensor([0.0]))
    dist.barrier()
    try:
        yield
    finally:
        may_end.set()


def a_slow_callback_is_not_passed(me):
    _late(me)
    futures = _future(me), _future(me)
    first, second = futures[0].then(_sum_of(me, 1, SLOW)), futures[1].then(_sum_of(me, 10))
    same([first.wait(), second.wait()], [2, 20])


def nor_by_waiting_for_later_work(me):
    _late(me)
    works = [dist.all_reduce(me.tensor([0.0]), async_op=True) for _ in range(2)]
    first = works[0].get_future().then(_sum_of(me, 1, SLOW))
    second = works[1].get_future().then(_sum_of(me, 10))
    works[1].wait()
    same([first.value(), second.value()], [2, 20])


def nor_by_the_future_of_work_that_has_finished(me):
    _late(me)
    works = [dist.all_reduce(me.tensor([0.0]), async_op=True) for _ in range(2)]
    first = works[0].get_future().then(_sum_of(me, 1, SLOW))
    works[1].wait()
    second = works[1].get_future().then(_sum_of(me, 10))
    same([first.wait(), second.wait()], [2, 20])


def what_a_callback_sets_up_comes_before_later_callbacks(me):
    def set_up(_):
        inner.append(_future(me).then(_sum_of(me, 1, SLOW)))

    with _held(me):
        inner, futures = [], (_future(me), _future(me))
        futures[0].then(set_up)
        second = futures[1].then(_sum_of(me, 10))
    same([second.wait(), inner[0].wait()], [20, 2])


def a_callback_may_wait_for_a_later_one(me):
    """Rank 1 comes only once rank 0 has added both callbacks."""
    if me.rank == 1:
        dist.recv(me.tensor([0]), 0)
        torch.futures.wait_all([_future(me), _future(me)])
        return
    first, second = _future(me), _future(me).then(lambda _: 3)
    total = first.then(lambda _: second.wait() + torch.futures.wait_all([second])[0])
    dist.send(me.tensor([0]), 1)
    same(total.wait(), 6)


def a_blocked_callback_holds_up_no_other_group(me):
    other, ran = me.group("rsccl"), threading.Event()
    with _held(me):
        blocked = _future(me).then(lambda _: me.rank == 1 or ran.wait(20))
    _future(me, other).then(lambda _: ran.set()).wait()
    assert blocked.wait()


def _with_pending_futures(me, *callbacks):
    """Rank 0 adds `callbacks`, each to a call that rank 1 makes only afterwards."""
    if me.rank == 1:
        dist.recv(me.tensor([0]), 0)
    works = [dist.all_reduce(me.tensor([0.0]), async_op=True) for _ in callbacks]
    if me.rank == 1:
        return [work.wait() for work in works]
    futures = [work.get_future().then(it) for work, it in zip(works, callbacks, strict=True)]
    dist.send(me.tensor([0]), 1)
    return works, futures


def a_wait_times_out_on_a_running_callback(me):
    may_end = threading.Event()
    started = _with_pending_futures(me, lambda _: may_end.wait(20))
    dist.barrier()
    if me.rank == 0:
        (work,), (future,) = started
        with pytest.raises(dist.DistBackendError, match="callbacks have not"):
            work.wait(timedelta(milliseconds=50))
        may_end.set()
        assert work.wait() and future.done()
    dist.barrier()


def dropped_work_on_another_group_holds_up_no_callback(me):
    def start(_):
        dist.all_reduce(me.tensor([0.0]), group=other, async_op=True)

    other, ran = me.group("rsccl"), threading.Event()
    _with_pending_futures(me, start, lambda _: ran.set())
    has_run = me.rank == 1 or ran.wait(5)
    dist.barrier()
    if me.rank == 1:
        start(None)
    dist.barrier(other)
    assert has_run


def callbacks_on_two_groups_run_in_the_order_that_they_were_set_up(me):
    """The second call finishes first."""

    def set_up(_):
        for name, group in ("first", None), ("second", other):
            inner.append(_future(me, group).then(lambda _, name=name: ran.append(name)))

    other, inner, ran = me.group("rsccl"), [], []
    started = _with_pending_futures(me, set_up)
    if me.rank == 1:
        _future(me, other).wait()
        _late(me)
        _future(me).wait()
    else:
        started[1][0].wait()
        torch.futures.wait_all(inner)
        same(ran, ["first", "second"])


def a_callback_that_runs_at_once_keeps_the_order_by_waiting(me):
    works = [dist.all_reduce(me.tensor([0.0]), async_op=True) for _ in range(2)]
    _late(me)
    first = works[0].get_future().then(lambda _: _future(me).then(_sum_of(me, 1)).wait())
    second = works[1].get_future().then(_sum_of(me, 10))
    same([first.wait(), second.wait()], [2, 20])


@pytest.mark.parametrize(
    "case",
    [
        a_slow_callback_is_not_passed,
        nor_by_waiting_for_later_work,
        nor_by_the_future_of_work_that_has_finished,
        what_a_callback_sets_up_comes_before_later_callbacks,
        a_blocked_callback_holds_up_no_other_group,
        a_wait_times_out_on_a_running_callback,
        dropped_work_on_another_group_holds_up_no_callback,
        callbacks_on_two_groups_run_in_the_order_that_they_were_set_up,
        a_callback_that_runs_at_once_keeps_the_order_by_waiting,
    ],
)
def test_on_the_cpu(ranks, case):
    ranks(2).run(case)


def test_a_callback_may_wait_for_a_later_one(ranks):
    ranks(2).run(a_callback_may_wait_for_a_later_one, timeout=20)


def _train_with_power_sgd(me, is_reference):
    hook = powerSGD_hook.powerSGD_hook

    def in_turn(_, bucket):
        (future := hook(state, bucket)).wait()
        return future

    torch.manual_seed(0)
    group = me.group(me.reference) if is_reference else None
    layers = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6))).to(me.device)
    model = nn.parallel.DistributedDataParallel(layers, process_group=group, bucket_cap_mb=0.01)
    state = powerSGD_hook.PowerSGDState(group, 2, start_powerSGD_iter=2)
    model.register_comm_hook(*((None, in_turn) if is_reference else (state, hook)))
    torch.manual_seed(me.rank)
    for x in torch.randn(8, 4, 64).to(me.device):
        model.zero_grad()
        model(x).square().sum().backward()
    assert len(state.q_memory_dict) > 2
    return torch.cat([it.grad.flatten() for it in model.parameters()]).cpu()


def test_power_sgd_trains_with_several_buckets(ranks, device):
    """The reference waits for each bucket, since gloo would hang otherwise."""
    found, right = (ranks(2, device).run(_train_with_power_sgd, it) for it in (False, True))
    torch.testing.assert_close(found, right)


def _race_a_callback(me):
    """On rank 0 the program's next call overtakes the callback's."""
    try:
        with _held(me):
            future = _future(me).then(_sum_of(me, 1))
            if me.rank == 0:
                dist.all_reduce(torch.ones(2))
        future.wait()
    except RuntimeError as error:
        return str(error)


def test_a_mismatch_beside_a_callback_says_what_to_do(launch):
    message = launch(2).run(_race_a_callback)[0]
    assert "ranks disagree" in message and "wait for the future" in message
