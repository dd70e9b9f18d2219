"""A Communicator's batches of sends and receives."""

import numpy as np
import pytest
import torch

import rsccl
from harness.checks import same

# More than any link buffers, so that sends which ran before the receives would never end.
LARGE = 1 << 21


def _exchange_with_all(me, async_op):
    comm, everyone = rsccl.Communicator.of(), range(me.size)
    sends = [(me.tensor([10 * me.rank + peer]), peer) for peer in everyone]
    sends += [(me.tensor([me.rank + 0.5] * 2), peer) for peer in everyone]
    firsts = me.tensor([-1] * me.size)
    seconds = me.tensor([[-1.0] * me.size] * 2)
    recvs = [(firsts[peer : peer + 1], peer) for peer in everyone]
    recvs += [(seconds[:, peer], peer) for peer in everyone]
    work = comm.send_recv(sends, recvs, tag=3, async_op=async_op)
    assert (work is not None) == async_op
    if async_op:
        work.wait()
    same(firsts, [10 * peer + me.rank for peer in everyone])
    same(seconds, [[peer + 0.5 for peer in everyone]] * 2)


@pytest.mark.parametrize("async_op", [False, True])
def test_each_peers_tensors_match_in_order(ranks, device, async_op):
    ranks(3, device).run(_exchange_with_all, async_op)


def _shift_in_place(me):
    x = torch.arange(LARGE, device=me.device) + me.rank
    left, right = (me.rank - 1) % me.size, (me.rank + 1) % me.size
    rsccl.Communicator.of().send_recv([(x, right)], [(x, left)])
    same(x, torch.arange(LARGE) + left)


def test_a_tensor_can_be_sent_and_replaced(ranks, device):
    ranks(3, device).run(_shift_in_place)


def _meet_single_calls(me):
    with rsccl.Communicator.of().subgroup([0, 1]) as comm:
        mine, theirs = me.tensor([me.rank + 1]), me.tensor([0])
        if me.rank == 0:
            comm.send_recv([(mine, 1)], [(theirs, 1)], use_comm_stream=True)
        else:
            comm.recv(theirs, 0)
            comm.send(mine, 0)
        return theirs.item()


def test_a_batch_meets_single_calls(ranks, device):
    assert ranks(2, device).run(_meet_single_calls) == [2, 1]


def _swap_arrays(me):
    mine, theirs, peer = np.array([me.rank]), np.array([-1]), 1 - me.rank
    rsccl.Communicator.of().send_recv(zip([mine], [peer], strict=True), [(theirs, peer)])
    return theirs.tolist()


def test_other_libraries_arrays_are_used_in_place(ranks):
    assert ranks(2).run(_swap_arrays) == [[1], [0]]


def _refuse(me):
    comm, peer, x = rsccl.Communicator.of(), 1 - me.rank, me.tensor([7, 7])
    with pytest.raises(ValueError, match=r"\b5\b"):
        comm.send_recv([(x, peer)], [(x.clone(), 5)])
    with pytest.raises(TypeError, match=r"\(tensor, rank\) pairs"):
        comm.send_recv([x])
    assert comm.send_recv() is None
    comm.send_recv(async_op=True).wait()
    comm.send_recv([(me.tensor([me.rank] * 2), peer)], [(x, peer)])
    same(x, [peer] * 2)


def test_a_bad_batch_sends_nothing(ranks, device):
    ranks(2, device).run(_refuse)
