"""send, recv and their batches."""

import pytest
import torch
import torch.distributed as dist

from harness.checks import same


def _wait(works):
    for work in works:
        work.wait()


def messages_arrive_in_order(me):
    for size in (0, 1, 1000, 1_000_000, 2):
        message = torch.arange(size, device=me.device)
        if me.rank == 0:
            dist.send(message, 1)
            dist.isend(message + 1, 1).wait()
        elif me.rank == 1:
            first, second = torch.zeros_like(message), torch.zeros_like(message)
            work = dist.irecv(first, 0)
            same(dist.recv(second, 0), 0)
            work.wait()
            same([first, second], [message, message + 1])


def a_batch_of_large_messages_goes_round_a_ring(me):
    count = 4_000_000
    got = torch.zeros(count, device=me.device)
    left, right = (me.rank - 1) % me.size, (me.rank + 1) % me.size
    sent = torch.full_like(got, me.rank)
    batch = [dist.P2POp(dist.isend, sent, right), dist.P2POp(dist.irecv, got, left)]
    _wait(dist.batch_isend_irecv(batch))
    same(got.unique(), [left])


def a_batch_needs_only_its_own_peers_and_meets_plain_calls(me):
    tensor = me.tensor([me.rank])
    if me.rank == 0:
        _wait(dist.batch_isend_irecv([dist.P2POp(dist.irecv, tensor, 2)]))
    elif me.rank == 2:
        dist.send(tensor, 0)
    same(tensor, [[2], [1], [2]][me.rank])


def peers_in_a_subgroup_are_named_by_global_rank(me):
    group = dist.new_group([1, 2])
    tensor = me.tensor([me.rank])
    if me.rank == 2:
        dist.send(tensor, 1, group)
    elif me.rank == 1:
        same(dist.recv(tensor, 2, group), 2)
    same(tensor, [[0], [2], [2]][me.rank])
    dist.destroy_process_group(group)


def objects_are_sent(me):
    objects = [{"from": me.rank}, None]
    if me.rank == 0:
        dist.send_object_list(objects, 1, device=me.device)
    elif me.rank == 1:
        dist.recv_object_list(objects, 0, device=me.device)
        same(objects, [{"from": 0}, None])


@pytest.mark.parametrize(
    "case",
    [
        messages_arrive_in_order,
        a_batch_of_large_messages_goes_round_a_ring,
        a_batch_needs_only_its_own_peers_and_meets_plain_calls,
        peers_in_a_subgroup_are_named_by_global_rank,
        objects_are_sent,
    ],
)
def test_on_three_ranks(ranks, device, case):
    ranks(3, device).run(case)


def _relay_past_a_pending_receive(me):
    """Rank 1 sends only after rank 0 has talked to rank 2, with its receive from 1 pending."""
    tensor, late = me.tensor([7]), me.tensor([0])
    # Connect the pairs and load every kernel first: CUDA does either only while the GPU is idle.
    for sender, receiver in ((1, 0), (0, 2), (2, 1)):
        if me.rank == sender:
            dist.send(tensor, receiver)
        elif me.rank == receiver:
            dist.recv(tensor, sender)
    if me.rank == 0:
        pending = dist.irecv(late, 1)
        dist.isend(tensor, 2).wait()
        pending.wait()
    else:
        source, destination = {2: (0, 1), 1: (2, 0)}[me.rank]
        dist.recv(late, source)
        dist.send(late, destination)
    same(late, [7])


def test_a_silent_peer_does_not_hold_up_another(launch, device):
    # Streams that share one of the GPU's hardware queues would wait for each other.
    launch(3, device, env={"CUDA_DEVICE_MAX_CONNECTIONS": "32"}).run(_relay_past_a_pending_receive)


def tags_are_matched_out_of_order(me):
    for size in (1, 1_000_000):
        tensors = {tag: torch.full((size,), tag * (me.rank == 0)) for tag in (1, 2)}
        if me.rank == 0:
            _wait([dist.isend(tensors[tag], 1, tag=tag) for tag in (1, 2)])
        elif me.rank == 1:
            for tag in (2, 1):
                dist.recv(tensors[tag], 0, tag=tag)
                same(tensors[tag].unique(), [tag])


def both_ranks_may_send_a_small_message_first(me):
    if me.rank < 2:
        got = me.tensor([9])
        dist.send(me.tensor([me.rank]), 1 - me.rank)
        dist.recv(got, 1 - me.rank)
        same(got, [1 - me.rank])


def a_receive_from_any_rank_names_its_sender(me):
    tensor = me.tensor([me.rank])
    if me.rank:
        dist.send(tensor, 0, tag=5)
        return
    first = dist.recv(tensor, tag=5)
    same(tensor, [first])
    work = dist.irecv(tensor, tag=5)
    work.wait()
    same([work._source_rank(), tensor], [3 - first, [3 - first]])


@pytest.mark.parametrize(
    "case",
    [
        tags_are_matched_out_of_order,
        both_ranks_may_send_a_small_message_first,
        a_receive_from_any_rank_names_its_sender,
    ],
)
def test_on_the_cpu(ranks, case):
    ranks(3).run(case)


def _receive_from_any_rank(me):
    with pytest.raises((RuntimeError, ValueError), match="needs a source rank"):
        dist.recv(me.tensor([0]))


@pytest.mark.gpu
def test_a_gpu_receive_from_any_rank_is_refused(ranks):
    ranks(2, "cuda").run(_receive_from_any_rank)
