"""Work objects, futures, functional collectives, and torch.compile."""

import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable

from harness.checks import counting, same


def _eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def _each_operation(me):
    """Starts each operation in turn. Yields its work, its outputs and what they must become."""
    how, peer = {"async_op": True}, 1 - me.rank

    def own():
        return me.tensor([me.rank + 1.0, 10])

    def blank(count):
        # Strided, so that the result has to be copied back without anyone waiting.
        return torch.zeros(2 * count, device=me.device)[::2]

    yield dist.all_reduce(x := blank(2).copy_(own()), **how), [x], [[3, 20]]
    yield dist.broadcast(x := own(), 1, **how), [x], [[2, 10]]
    yield dist.reduce(x := own(), 0, **how), [x], [[[3, 20], [2, 10]][me.rank]]
    yield dist.all_gather(xs := [blank(2), blank(2)], own(), **how), xs, [[1, 10], [2, 10]]
    yield dist.all_gather_into_tensor(x := blank(4), own(), **how), [x], [[1, 10, 2, 10]]
    yield dist.reduce_scatter_tensor(x := blank(1), own(), **how), [x], [[[3], [20]][me.rank]]
    yield dist.all_to_all_single(x := blank(2), own(), **how), [x], [[[1, 2], [10, 10]][me.rank]]
    parts = None if me.rank else [own(), own()]
    yield dist.scatter(x := blank(2), parts, 0, **how), [x], [[1, 10]]
    xs = [] if me.rank else [blank(2), blank(2)]
    yield dist.gather(own(), xs or None, 0, **how), xs, [[1, 10], [2, 10]][: len(xs)]
    yield dist.barrier(**how), [], []
    if me.rank:
        yield dist.irecv(x := blank(2), peer), [x], [[1, 10]]
    else:
        yield dist.isend(own(), peer), [], []


def every_work_completes_without_being_waited_on(me):
    for work, outputs, expected in _each_operation(me):
        _eventually(work.is_completed)
        same(outputs, expected)


def every_work_has_a_future_of_its_outputs(me):
    for work, outputs, expected in _each_operation(me):
        value = work.get_future().wait()
        same(outputs, expected)
        if outputs:
            same(value, expected)
            same(work.result(), expected)
        same([work.wait(), work.wait()], [True, True])


def callbacks_run_unprompted_and_may_call_the_group(me):
    """PowerSGD's hook waits for a second collective inside the first one's callback."""
    ran = threading.Event()

    def again(future):
        second = dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]
        ran.set()
        return second + 1

    future = dist.all_reduce(me.tensor([1.0]), async_op=True).get_future().then(again)
    assert ran.wait(20)
    same(future.wait(), [5])


def the_result_future_reports_success(me):
    work = dist.all_reduce(me.tensor([1.0]), async_op=True)
    same(int(work.get_future_result().wait()), int(torch._C._distributed_c10d.WorkResult.SUCCESS))


def many_works_may_be_pending_and_be_waited_on_in_any_order(me):
    count = 2000 if me.device.type == "cpu" else 40
    tensors = torch.arange(count, device=me.device)
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors.split(1)]
    for work in reversed(works):
        work.wait()
    same(tensors, 2 * torch.arange(count))


def a_dropped_work_still_runs_and_then_lets_go_of_its_tensor(me):
    kept, dropped = me.tensor([1.0]), me.tensor([1.0])
    storage = weakref.ref(dropped.untyped_storage())
    dist.all_reduce(kept, async_op=True)
    dist.all_reduce(dropped, async_op=True)
    del dropped

    def all_let_go():
        holders = me.tensor([int(storage() is not None)])
        dist.all_reduce(holders)
        return holders.item() == 0

    _eventually(all_let_go)
    same(kept, [2])


def _functional_results(x, group):
    return [
        functional.all_reduce(x, "avg", group) + 1,
        functional.all_gather_tensor(x, 0, group) * 2,
        functional.reduce_scatter_tensor(x, "sum", 0, group) + 0,
        functional.all_to_all_single(x, None, None, group) + 0,
        functional.broadcast(x, 1, group) + 0,
        torch.cat(functional.all_reduce_coalesced([x, x[:1] * 2], "max", group)),
        torch.cat(functional.all_gather_into_tensor_coalesced([x, x[:1] * 2], group)),
        torch.cat(functional.reduce_scatter_tensor_coalesced([x, x * 2], "sum", [0, 0], group)),
    ]


def _check_functional(me, function):
    with counting() as counts:
        results = function(me.tensor([1.0, 2.0]) + 2 * me.rank, dist.group.WORLD)
        own = [[4], [1, 3], [4, 8]] if me.rank == 0 else [[6], [2, 4], [6, 12]]
        gathered = [1, 2, 3, 4, 2, 6]
        same(results, [[3, 4], [2, 4, 6, 8], *own[:2], [3, 4], [3, 4, 6], gathered, own[2]])
    same(len(counts), 5)
    same(torch._C._distributed_c10d._get_work_registry_size(), 0)


def functional_collectives_work(me):
    _check_functional(me, _functional_results)


def functional_collectives_compile_into_one_graph(me):
    _check_functional(me, torch.compile(_functional_results, backend="aot_eager", fullgraph=True))


def differentiable_collectives_carry_gradients(me):
    x = me.tensor([1.0, 2.0]).requires_grad_()
    whole = functional.all_gather_tensor_autograd(x, 0, dist.group.WORLD)
    (whole * me.tensor([1, 2, 3, 4])).sum().backward()
    same(x.grad, [[2, 4], [6, 8]][me.rank])
    for collective in (differentiable.all_reduce, lambda x: sum(differentiable.all_gather(x))):
        same(torch.autograd.grad(collective(x).sum(), x), [[2, 2]])


@pytest.mark.parametrize(
    "case",
    [
        every_work_completes_without_being_waited_on,
        every_work_has_a_future_of_its_outputs,
        callbacks_run_unprompted_and_may_call_the_group,
        the_result_future_reports_success,
        many_works_may_be_pending_and_be_waited_on_in_any_order,
        a_dropped_work_still_runs_and_then_lets_go_of_its_tensor,
        functional_collectives_work,
        functional_collectives_compile_into_one_graph,
        differentiable_collectives_carry_gradients,
    ],
)
def test_on_two_ranks(ranks, device, case):
    ranks(2, device).run(case)


def _start_sum(me):
    me.state["tensor"] = me.tensor([1.0])
    work = me.state["work"] = dist.all_reduce(me.state["tensor"], async_op=True)
    return work.is_completed()


def _finish_sum(me):
    work = me.state.pop("work")
    work.wait()
    return me.state.pop("tensor").item(), work.is_completed(), work.is_success()


def test_work_is_pending_until_the_last_rank_calls(ranks, device):
    pool = ranks(2, device)
    pool.run(_start_sum)
    pool.run(_finish_sum)
    assert pool.run(_start_sum, on=[0]) == [False]
    pool.run(_start_sum, on=[1])
    assert pool.run(_finish_sum) == [(2, True, True)] * 2
