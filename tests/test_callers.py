"""What callers may do with their tensors and with the work that they get."""

import time
import weakref

import pytest
import torch
import torch.distributed as dist

import rsccl
from harness.checks import same

COUNT = 1 << 18


def _over_tcp(me):
    options = rsccl.Options(shared_memory_bytes=0)
    return me.cached("tcp", lambda: dist.new_group(pg_options=options, timeout=me.timeout))


def _full(me, value, count=COUNT):
    return torch.full((count,), float(value), device=me.device)


STARTS = {
    "send": lambda me, x: (dist.irecv if me.rank else dist.isend)(x, 1 - me.rank),
    "receive": lambda me, x: (dist.isend if me.rank else dist.irecv)(x, 1 - me.rank),
    "all_reduce": lambda me, x: dist.all_reduce(x, async_op=True),
}


def _start_and_swap(me, call, step):
    """The old memory is let go of, and new tensors get the chance to take it."""
    x = _full(me, 1, step * COUNT)[::step].detach()
    storage = weakref.ref(x.untyped_storage())
    work = STARTS[call](me, x)
    x.data = _full(me, 7)
    me.state["swapped"] = work, [x, *(_full(me, 7) for _ in range(4))]
    return storage() is not None


def _finish_swapped(me):
    work, bystanders = me.state.pop("swapped")
    work.wait()
    return torch.cat(bystanders).unique().tolist()


def _take_part(me, call):
    STARTS[call](me, x := _full(me, 2)).wait()
    return x.unique().tolist()


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
@pytest.mark.parametrize(("call", "right"), [("send", 1), ("receive", 2), ("all_reduce", 3)])
def test_a_call_keeps_the_memory_that_was_passed(ranks, device, call, right, step):
    pool = ranks(2, device)
    pool.run(_take_part, call)  # On a GPU the first call connects, which takes both ranks.
    [is_alive] = pool.run(_start_and_swap, call, step, on=[0])
    pool.start(_take_part, call, on=[1])
    assert pool.run(_finish_swapped, on=[0]) + pool.results(on=[1]) == [[7], [right]]
    assert is_alive or (call, step) == ("send", 2)


def _gather_into_one_buffer(me, is_even):
    group = _over_tcp(me) if me.device.type == "cpu" else None
    counts = [1000 + (0 if is_even else 100 * rank) for rank in range(me.size)]
    buffer = _full(me, -1, max(counts))
    outputs = [buffer[:count] if me.rank else _full(me, -1, count) for count in counts]
    dist.all_gather(outputs, _full(me, me.rank, counts[me.rank]), group)
    if me.rank == 0:
        same(outputs, [_full(me, rank, count) for rank, count in enumerate(counts)])


@pytest.mark.parametrize("is_even", [True, False], ids=["even", "uneven"])
def test_outputs_that_alias_spoil_no_other_ranks_result(ranks, device, is_even):
    ranks(4, device).run(_gather_into_one_buffer, is_even)


def _read_expanded_tensors(me):
    def expanded():
        return me.tensor([me.rank + 1.0]).expand(4)

    comm = rsccl.Communicator.of()
    for broadcast in (dist.broadcast, comm.broadcast):
        broadcast(x := torch.zeros(4, device=me.device) if me.rank else expanded(), 0)
        same(x, [1] * 4)
    dist.reduce(x := expanded() if me.rank else expanded().clone(), 0)
    same(x, [[3], [2]][me.rank] * 4)
    dist.scatter(x := _full(me, 0, 4), None if me.rank else [expanded()] * 2, 0)
    same(x, [1] * 4)
    if me.device.type == "cpu":
        array = _full(me, me.rank + 1, 4).numpy()
        if me.rank == 0:
            array.flags.writeable = False
        comm.broadcast(array, 0)
        same(array.tolist(), [1] * 4)


def test_a_tensor_that_is_only_read_may_be_expanded(ranks, device):
    ranks(2, device).run(_read_expanded_tensors)


class _Wrapper(dist.ProcessGroup):
    """Passes on the options that torch gave it, as wrappers written for gloo do."""

    def __init__(self, inner):
        super().__init__(inner.rank(), inner.size())
        self.inner, self.seen = inner, []

    def _waited(self, work):
        self.seen.append((work.is_completed(), work.wait(), work.get_future().wait()))
        return work

    def allreduce(self, tensors, options):
        return self._waited(self.inner.allreduce(tensors, options))

    def allgather(self, outputs, inputs, options):
        return self._waited(self.inner.allgather(outputs, inputs, options))


def _call_through_a_wrapper(me):
    world = dist.group.WORLD
    for inner in (world, world._get_backend(me.device)):
        wrapper = _Wrapper(inner)
        dist.all_reduce(me.tensor([1.0]), group=wrapper)
        dist.all_gather([me.tensor([9]), me.tensor([9])], me.tensor([me.rank]), wrapper)
        same(wrapper.seen, [(True, True, [[2]]), (True, True, [[0], [1]])])
    options = dist.BarrierOptions()
    options.asyncOp = False
    assert world.barrier(opts=options).is_completed()
    assert dist.all_reduce(me.tensor([1.0])) is None


def test_a_wrapper_groups_blocking_call_returns_finished_work(ranks):
    ranks(2).run(_call_through_a_wrapper)


def _cost_of_receives(me, count, reverse):
    """This process's time on a core, which a loaded machine stretches least."""
    group, values = dist.group.WORLD, torch.arange(count) * (1 - me.rank)
    messages = [([part], 1 - me.rank, tag) for tag, part in enumerate(values.split(1))]
    began = time.process_time()
    works = [group.recv(*it) for it in messages[:: -1 if reverse else 1]] if me.rank else []
    dist.barrier()
    for work in works or [group.send(*message) for message in messages]:
        work.wait()
    same(values, torch.arange(count))
    return time.process_time() - began


def test_the_order_of_many_posted_receives_does_not_change_their_cost(ranks):
    def cost(reverse):
        return ranks(2).run(_cost_of_receives, 100_000, reverse)[1]

    # A search through the receives would be too slow every time.
    assert any(cost(reverse=True) < 3 * cost(reverse=False) for _ in range(3))
