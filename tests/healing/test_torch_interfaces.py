"""What torch 2.16 asks of a backend beyond collectives. The cases follow torch's own tests."""

import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from faults.common import all_reduce, caught, eventually, expect, set_timeout

pytestmark = pytest.mark.skipif(torch.__version__ < "2.16", reason="the interfaces of torch 2.16")


def _backend(me):
    return dist.group.WORLD._get_backend(me.device)


def _start(me, backend="rsccl"):
    me.init(backend, enable_reconfigure=True)
    assert dist._supports_reconfigure() and (dist.get_rank(), dist.get_world_size()) == (me.rank, 3)
    with pytest.raises(dist.DistBackendError, match="reconfigured first"):
        dist.barrier()
    return dist._get_reconfigure_handle()


def _reconfigure(me, uuid, handles, seconds=30):
    assert dist._reconfigure(uuid, handles, timeout=timedelta(seconds=seconds)).wait()
    rank, size = dist.get_rank(), dist.get_world_size()
    assert dist.get_process_group_ranks(dist.group.WORLD) == list(range(size))
    assert _backend(me).get_error().name == "SUCCESS"
    dist.all_gather_single(found := me.tensor([0] * size), me.tensor([me.rank]))
    ahead = dist.P2POp(dist.isend, me.tensor([me.rank]), (rank + 1) % size)
    behind = dist.P2POp(dist.irecv, me.tensor([-1]), (rank - 1) % size)
    for work in dist.batch_isend_irecv([ahead, behind]):
        work.wait()
    assert (found[rank], behind.tensor) == (me.rank, found[rank - 1])
    return found.tolist()


@pytest.mark.parametrize(
    "rounds",
    [
        pytest.param([[[0, 1, 2]], [[0, 1, 2]]], id="the same again"),
        pytest.param([[[0, 1, 2]], [[0, 1]]], id="without the last"),
        pytest.param([[[0, 1, 2]], [[0, 2]]], id="without the middle"),
        pytest.param([[[0], [1], [2]], [[0, 1, 2]], [[0], [1], [2]]], id="down and up"),
        pytest.param([[[0]], [[2, 0, 1]]], id="late joiners"),
        pytest.param([[[0], [1, 2]], [[0, 1, 2]]], id="a merger"),
    ],
)
def test_reconfiguring(ranks, device, rounds):
    group = ranks(3, device, None)
    handles = group.run(_start)
    for uuid, lists in enumerate(rounds):
        for members in lists:
            given = [handles[rank] for rank in members]
            assert group.run(_reconfigure, uuid, given, on=members) == [members] * len(members)


def test_reconfiguring_under_the_names_of_torchs_backends(ranks):
    group = ranks(3, backend=None, env={"RSCCL_REPLACE": "nccl,gloo"})
    handles = group.run(_start, "cpu:gloo,cuda:nccl")
    assert group.run(_reconfigure, 1, handles[::-1]) == [[2, 1, 0]] * 3


def _abort(me):
    _backend(me).abort()
    return _backend(me).get_error().name


def test_reconfiguring_after_each_kind_of_failure(ranks):
    group, everyone = ranks(3, backend=None), [[0, 1, 2]] * 3
    handles = group.run(_start)
    expect(group.run(caught, _reconfigure, 1, handles[:2], 0.2, on=[0]), "timed out")
    assert group.run(_reconfigure, 2, set(handles)) == everyone
    expect(group.run(caught, _reconfigure, 2, handles), "already used")
    assert group.run(all_reduce) == [3] * 3
    assert group.run(_abort) == ["COMM_ERROR"] * 3
    assert group.run(_reconfigure, 3, handles) == everyone
    group.run(set_timeout, 0.05)
    expect(group.run(caught, all_reduce, on=[1]), "timed out")
    group.run(set_timeout, 30)
    assert group.run(_reconfigure, 4, handles) == everyone


def _hooks(me, handles):
    group, seen, aborts = dist.group.WORLD, [], []
    group.register_pre_hook(1, lambda call: seen.append(f"before {call.name.name}"))
    group.register_post_hook(1, lambda call: seen.append(f"after {call.name.name}"))
    group.register_abort_hook(1, lambda: aborts.append(1))
    dist._reconfigure(1, handles).wait()
    dist.all_reduce(torch.ones(1))
    dist._new_window()
    group.unregister_pre_hook(1)
    group.unregister_post_hook(1)
    for uuid in (2, 3):
        caught(me, all_reduce, 1 + me.rank)
        eventually(lambda uuid=uuid: len(aborts) == uuid - 1)
        dist._reconfigure(uuid, handles).wait()
    return seen


def test_hooks_fire_and_outlast_a_change_of_members(ranks):
    group = ranks(3, backend=None)
    names = ["RECONFIGURE", "ALLREDUCE", "NEW_WINDOW"]
    expected = [f"{when} {name}" for name in names for when in ("before", "after")]
    assert group.run(_hooks, group.run(_start)) == [expected] * 3


def _suspend(me):
    # Through the base class, as torch's own callers reach it.
    base, backend = torch._C._distributed_c10d.Backend, _backend(me)
    base.suspend(backend)
    asleep = base.memory_stats(backend)
    base.resume(backend)
    assert {"suspend", "persist", "total"} <= asleep.keys()
    return asleep["suspended"], base.memory_stats(backend)["suspended"], all_reduce(me)


def test_suspending(ranks):
    assert ranks(2).run(_suspend) == [(1, 0, 2)] * 2


def _estimate(me):
    times = []
    for count in (1, 2**20, 2**22):
        tensor = torch.ones(count, 2)[:, 0]
        with dist._time_estimator() as estimate:
            dist.all_reduce(tensor, async_op=True).wait()
        times.append(estimate.estimated_time)
        assert tensor.unique().tolist() == [1]
    with pytest.raises(KeyError), dist._time_estimator():
        raise KeyError
    return times


def test_an_estimate_runs_nothing_and_needs_no_other_rank(ranks):
    [(small, large, larger)] = ranks(2).run(_estimate, on=[0])
    assert 0 < small < large and larger == pytest.approx(4 * large, rel=0.01)
    assert ranks(2).run(all_reduce) == [2, 2]


def _put_in_a_ring(me, count, dtype, is_async):
    assert dist._supports_window()
    # The ranks' windows differ in size.
    memory = torch.full((count + 1 + me.rank,), 9, dtype=dtype, device=me.device)
    window, ahead, behind = (
        dist._new_window(memory),
        (me.rank + 1) % me.size,
        (me.rank - 1) % me.size,
    )
    for turn in range(3):
        source = torch.full((count,), me.rank + turn, dtype=dtype, device=me.device)
        early = window.wait_signal(behind, True) if is_async else None
        window.put(source, ahead, 1 + ahead, is_async).wait()
        source.fill_(-1)
        (early or window.wait_signal(behind, False)).wait()
        expected = [9] * (1 + me.rank) + [behind + turn] * count
        assert window.map_remote_tensor(me.rank).tolist() == expected
    window.signal(ahead, is_async)
    window.wait_signal(behind, False)
    assert window.get_attr(ahead).access_type.name == "SEPARATE"
    window.put(torch.ones(1, dtype=dtype, device=me.device), me.rank, 0, False)
    window.tensor_deregister()
    assert memory[0] == 1


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("count", "dtype"), [(4, torch.float), (1024, torch.int), (2**21, torch.int8)]
)
def test_windows(ranks, device, count, dtype, is_async):
    ranks(2, device).run(_put_in_a_ring, count, dtype, is_async)


def _misuse_a_window(me):
    window, memory, peer = dist._new_window(), torch.ones(16), 1 - me.rank

    def refused(reason, call, *args):
        with pytest.raises(RuntimeError, match=reason):
            call(*args)

    refused("not registered", window.put, memory, 0, 0, False)
    refused("not registered", window.signal, 0, False)
    refused("contiguous", window.tensor_register, memory[::2])
    window.tensor_register(memory)
    refused("double registration", window.tensor_register, memory)
    if me.rank == 0:
        refused("exceeds the window size", window.put, memory, peer, 8, False)
        refused("exceeds", window.put, memory[:1], peer, sys.maxsize, False)
        refused("nonnegative", window.put, memory[:1], peer, -1, False)
        refused("does not match", window.put, memory.int(), peer, 0, False)
        refused("no rank 2", window.signal, 2, False)
        refused("own window", window.map_remote_tensor, peer)
    window.tensor_deregister()


def test_a_window_refuses_on_the_rank_that_errs(ranks):
    ranks(2).run(_misuse_a_window)
