"""Shrinking and re-forming while ranks die, under any torch."""

import contextlib
import os
import pickle
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rsccl
import rsccl.nccl
from faults import namespaces
from faults.common import (
    PROMPT,
    all_reduce,
    caught,
    eventually,
    excess,
    expect,
    holdings,
    set_timeout,
    tcp_sockets,
)
from faults.hangs import states
from rsccl import _launcher
from rsccl._status.ranks import is_stopped


def lost(me, function, *args):
    """The lost ranks of what `function` raises, which must be prompt."""
    began = time.monotonic()
    with pytest.raises(dist.DistBackendError) as raised:
        function(me, *args)
    assert time.monotonic() < began + PROMPT
    assert pickle.loads(pickle.dumps(raised.value)).lost_ranks == raised.value.lost_ranks
    return raised.value.lost_ranks


def kill(ranks, *victims):
    for victim in victims:
        os.kill(ranks.pids[victim], signal.SIGKILL)
    assert [ranks.exit_code(victim) for victim in victims] == [-signal.SIGKILL] * len(victims)


def handle(me):
    return rsccl.Communicator.of().handle()


def reform(me, uuid, handles, seconds=60):
    rsccl.Communicator.of().reform(uuid, handles, timeout=timedelta(seconds=seconds))


def members(me):
    """The first ranks of the group's members, as each way of asking agrees."""
    comm, size = rsccl.Communicator.of(), dist.get_world_size()
    dist.all_gather_into_tensor(found := me.tensor([0] * size), me.tensor([me.rank]))
    assert (
        (comm.rank, comm.size) == (dist.get_rank(), size) == (found.tolist().index(me.rank), size)
    )
    dist.broadcast(last := me.tensor([me.rank]), size - 1)
    assert last == found[-1]
    return found.tolist()


def _shrink(me, excluded):
    dist.shrink_group(excluded)
    return members(me)


def test_ranks_that_die_together_are_all_listed(launch, layout):
    ranks, alive = launch(5, env=layout), [1, 2, 4]
    survivors = [ranks.pids[rank] for rank in alive]
    # A survey waits for the last of the control links, over which a death is seen.
    states(survivors[0])
    # Stopped, the survivors cannot have a verdict before the second death.
    for pid in survivors:
        os.kill(pid, signal.SIGSTOP)
    eventually(lambda: all(map(is_stopped, survivors)))
    kill(ranks, 0, 3)
    for pid in survivors:
        os.kill(pid, signal.SIGCONT)
    assert ranks.run(lost, all_reduce, on=alive) == [[0, 3]] * 3
    assert ranks.run(_shrink, [0, 3], on=alive) == [alive] * 3


@pytest.mark.parametrize("is_waiting", [False, True], ids=["before", "during"])
def test_a_death_around_a_shrink_is_named_to_all_and_the_next_try_works(launch, is_waiting):
    ranks, early, late = launch(5), [1, 3], [2]
    ranks._store = None  # As if it had died with rank 0.
    kill(ranks, 4, *([] if is_waiting else [0]))
    ranks.start(lost, _shrink, [4], on=early)
    if is_waiting:
        time.sleep(0.3)
        kill(ranks, 0)
    assert ranks.results(on=early) == [[0, 4]] * 2
    ranks.start(_shrink, [0, 4], on=early)
    expect(ranks.run(caught, _shrink, [4], on=late), f"rank 0, pid {ranks.pids[0]} on ", "died")
    ranks.start(_shrink, [0, 4], on=late)
    assert ranks.results(on=[1, 2, 3]) == [[1, 2, 3]] * 3


def _alone(me):
    me.cached("baseline", lambda: holdings(me))
    me.init(store=dist.HashStore(), rank=0, world_size=1)
    return handle(me)


def _leftovers(me):
    dist.destroy_process_group()
    return excess(me, me.state.pop("baseline"))


def test_a_group_grows_shrinks_and_turns_in_place_and_leaves_nothing(ranks, device):
    group = ranks(3, device, None)
    handles = group.run(_alone)
    for uuid, order in enumerate([[0, 1], [2, 1, 0], [2], [1, 0, 2]]):
        group.run(reform, uuid, [handles[rank] for rank in order], on=order)
        assert group.run(members, on=order) == [order] * len(order)
    left = group.run(_leftovers)
    assert device == "cuda" or left == [{}] * 3


def test_a_death_while_a_group_re_forms_leaves_it_to_try_again(launch, layout):
    ranks = launch(4, env=layout)
    handles = ranks.run(handle)
    ranks.start(caught, reform, 1, handles, on=[0, 1, 2])
    time.sleep(0.3)
    kill(ranks, 0)
    expect(ranks.results(on=[1, 2]), f"rank 0, pid {ranks.pids[0]} on ", "died")
    assert ranks.run(lost, reform, 1, handles, on=[3]) == [[0]]
    ranks.run(reform, 2, set(handles[1:]), on=[1, 2, 3])
    assert ranks.run(members, on=[1, 2, 3]) == [[1, 2, 3]] * 3


def test_a_host_that_is_cut_off_is_lost_and_a_stopped_rank_is_not(launch):
    ranks = launch(4, backend=None)
    namespaces.wire(ranks)
    ranks.run(_use_interface)
    handles = ranks.run(_alone)
    ranks.run(reform, 1, handles)
    ranks.run(set_timeout, 1)
    namespaces.unplug(ranks, 3)
    os.kill(ranks.pids[2], signal.SIGSTOP)
    assert ranks.run(lost, all_reduce, on=[0, 1]) == [[3]] * 2
    assert ranks.run(lost, reform, 2, handles, 1, on=[0, 1]) == [[3]] * 2
    ranks.run(reform, 3, handles[:2], on=[0, 1])
    assert ranks.run(members, on=[0, 1]) == [[0, 1]] * 2


def _use_interface(me):
    os.environ["RSCCL_SOCKET_IFNAME"] = "eth0"


def _send_across_epochs(me, handles):
    if me.rank == 0:
        dist.send(torch.tensor([1]), 1)
    reform(me, 7, handles)
    value = torch.tensor([2 - 2 * me.rank])
    (dist.recv if me.rank else dist.send)(value, 1 - me.rank)
    return value.item()


def _connections(me):
    ends = set()
    for found in tcp_sockets():
        # A listener has no peer, and nor has a connection that is just closing.
        with contextlib.suppress(OSError):
            ends.add(found.getsockname() + found.getpeername())
    return ends


def test_survivors_keep_their_control_links_but_no_message(launch, layout):
    ranks = launch(2, env=layout)
    handles = ranks.run(handle)
    ranks.run(reform, 1, handles)
    before = ranks.run(_connections)
    assert ranks.run(_send_across_epochs, handles) == [2, 2]
    # One is the store's.
    assert all(len(old & new) > 1 for old, new in zip(before, ranks.run(_connections), strict=True))


def _refuse(me, handles):
    own, other = handles[me.rank], handles[1 - me.rank]
    for given, reason in [
        ([other], "own handle is not among"),
        ([], "own handle is not among"),
        ([own, own], "listed twice"),
        ([own, other[:-2]], "is not a handle"),
        ([own, "é" * 99], "is not a handle"),
    ]:
        with pytest.raises(ValueError, match=reason):
            reform(me, 1, given)
    with pytest.raises(TypeError, match="not one string"):
        reform(me, 1, own)
    if me.rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"timed out .* rank 1 did not") as late:
            reform(me, 1, handles, 0.2)
        assert late.value.lost_ranks == []
        with pytest.raises(dist.DistBackendError, match="already used"):
            reform(me, 1, handles)
    return members(me)


def _initialize(me):
    me.init()
    return handle(me)


def test_a_try_that_fails_leaves_a_sound_group_as_it_was(ranks):
    group = ranks(2, backend=None)
    assert group.run(_refuse, group.run(_initialize)) == [[0, 1]] * 2


def _abort_and_go_on(me, handles):
    comm = rsccl.Communicator.of()
    if me.rank == 1:
        comm.abort()
    with pytest.raises(dist.DistBackendError, match="rank 1 aborted the group") as raised:
        comm.barrier()
    comm.reform(1, handles[::-1])
    return raised.value.lost_ranks, members(me)


def test_an_abort_fails_all_ranks_and_loses_none(ranks):
    group = ranks(2, backend=None)
    assert group.run(_abort_and_go_on, group.run(_initialize)) == [([], [1, 0])] * 2


def _step(me):
    if "model" not in me.state:
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False))
        me.state["model"] = nn.parallel.DistributedDataParallel(layers)
    model = me.state["model"]
    gradients = []
    for forward, value in ((model, float(me.rank)), (model.module, me.state.get("mean", 0.0))):
        with model.no_sync() if gradients else torch.enable_grad():
            model.zero_grad()
            forward(torch.full((1, 2), value)).sum().backward()
        gradients.append([it.grad.clone() for it in model.parameters()])
    return gradients


def _heal_ddp(me, handles, mean):
    reform(me, 1, handles)
    rsccl.elastic.reset_ddp(me.state["model"])
    me.state["mean"] = mean
    for _ in range(3):
        torch.testing.assert_close(*_step(me))


def test_a_ddp_model_goes_on_with_a_replacement(launch):
    old, new = launch(3), launch(1)
    handles = old.run(handle)[1:] + new.run(handle)
    for ranks in (old, old, new):
        ranks.run(_step)
    kill(old, 0)
    assert old.run(lost, _step, on=[1, 2]) == [[0]] * 2
    new.start(_heal_ddp, handles, 1.0)
    old.run(_heal_ddp, handles, 1.0, on=[1, 2])
    new.results()


def _join_across(me, port, first):
    group = rsccl.join_group(dist.TCPStore("127.0.0.1", port), first + me.rank, 3, name="sync")
    dist.broadcast(weights := torch.tensor([first + me.rank + 5.0]), src=2, group=group)
    names = [None] * 3
    dist.all_gather_object(names, me.rank, group=group)
    with pytest.raises(ValueError, match="is taken"):
        rsccl.join_group(dist.HashStore(), 0, 1, name="sync")
    found = dist.get_rank(group), dist.get_world_size(group), weights.item(), names
    dist.destroy_process_group(group)
    return found


def test_two_jobs_make_one_group(ranks):
    store, servers, trainer = _launcher.serve_store(), ranks(2), ranks(1, backend=None)
    trainer.start(_join_across, store.port, 2)
    found = servers.run(_join_across, store.port, 0) + trainer.results()
    assert found == [(rank, 3, 7.0, [0, 1, 0]) for rank in range(3)]
    assert servers.run(all_reduce) == [2, 2]


def _join_alone_and_make_a_subgroup(me):
    me.init()
    if me.rank == 0:
        rsccl.join_group(dist.HashStore(), 0, 1)
    return dist.new_group([0, 1], timedelta(seconds=20), use_local_synchronization=True).group_name


def test_a_joined_group_does_not_change_the_names_of_later_ones(ranks):
    first, second = ranks(2, backend=None).run(_join_alone_and_make_a_subgroup)
    assert first == second


def _join_on_the_gpu(me, port):
    group = rsccl.join_group(dist.TCPStore("127.0.0.1", port), 1 - me.rank, 2)
    dist.broadcast(weights := me.tensor([me.rank + 5.0]), src=0, group=group)
    old, comm = rsccl.nccl.handle(group), rsccl.Communicator.of(group)
    dist.all_gather_object(handles := [None] * 2, comm.handle())
    comm.reform(1, handles)
    found = weights.item(), old.closed, rsccl.nccl.handle(group).rank
    dist.destroy_process_group(group)
    return found


@pytest.mark.gpu
def test_a_joined_group_takes_cuda_tensors_and_re_forming_closes_its_nccl_handle(ranks):
    store = _launcher.serve_store()
    assert ranks(2, "cuda").run(_join_on_the_gpu, store.port) == [(6, True, 0), (6, True, 1)]


def _reform_beside_a_graph(me):
    comm, tensor = rsccl.Communicator.from_store(dist.HashStore(), 0, 1), me.tensor([1.0])
    comm.all_reduce(tensor)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        comm.all_reduce(tensor)
    with pytest.raises(ValueError, match="a CUDA graph has captured"):
        comm.reform(1, [comm.handle()])
    del graph
    comm.reform(1, [comm.handle()])
    comm.close()


@pytest.mark.gpu
def test_a_graph_must_go_before_the_members_change(ranks):
    ranks(2, "cuda").run(_reform_beside_a_graph, on=[0])
