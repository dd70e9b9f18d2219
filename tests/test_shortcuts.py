"""The shim's shortcuts past torch's bindings change nothing but the time."""

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from harness.checks import same


def _fill_in_options(me):
    for kind in (dist.AllreduceOptions, dist.ReduceOptions, dist.ReduceScatterOptions):
        options = kind()
        for name in ("MAX", "SUM", "AVG", "PRODUCT", "MIN", "BAND", "BOR", "BXOR"):
            options.reduceOp = getattr(dist.ReduceOp, name)
            assert options.reduceOp.op.name == name
        for given, meant in [(False, False), (True, True), (0, False), (1, True)]:
            options.asyncOp = given
            assert options.asyncOp is meant
        for field, wrong in [("reduceOp", "SUM"), ("asyncOp", "no")]:
            with pytest.raises(TypeError):
                setattr(options, field, wrong)


def test_options_take_and_refuse_what_they_did(ranks):
    ranks(2).run(_fill_in_options)


def _reuse_options(me):
    options, world = dist.AllreduceOptions(), dist.group.WORLD
    for reduction, right in [(dist._make_nccl_premul_sum(2.0), 6), (dist.ReduceOp.SUM, 3)]:
        options.reduceOp = reduction
        world.allreduce([x := me.tensor([me.rank + 1.0])], options).wait()
        same(x, [right])


def test_a_plain_reduction_replaces_one_with_a_factor(ranks, device):
    ranks(2, device).run(_reuse_options)


def _pass_odd_ranks_and_tags(me):
    world, x = dist.group.WORLD, torch.tensor([me.rank + 1.0])
    transfer = world.recv if me.rank else world.send
    for peer, tag in [(2**32, 0), (0, 2**64), (1.0, 0), (0, None)]:
        with pytest.raises(TypeError):
            transfer([x], peer, tag)
    transfer([x], not me.rank, 7).wait()
    same(x, [1])


def test_a_rank_or_tag_that_is_no_int_is_left_to_torch(ranks):
    ranks(2).run(_pass_odd_ranks_and_tags)


class _Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **(kwargs or {}))


def _be_watched(me):
    x = me.tensor([1.0])
    with _Watcher() as watcher:
        dist.all_reduce(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(x)
    assert watcher.seen == ["c10d.allreduce_.default"]
    assert "c10d::allreduce_" in {event.name for event in profile.events()}
    same(x, [4])


def test_modes_and_the_profiler_see_the_dispatchers_call(ranks, device):
    ranks(2, device).run(_be_watched)


def _differentiate(me):
    x = me.tensor([1.0]).requires_grad_()
    dist.all_reduce(me.tensor([1.0]))
    dist.all_reduce(y := 2 * x)
    with pytest.warns(UserWarning, match="autograd kernel was not registered"):
        y.backward()
    same([y.detach(), x.grad], [[4], [2]])


def test_autograd_still_warns_of_a_collective_in_its_graph(ranks):
    ranks(2).run(_differentiate)
