"""How and when a group's ranks connect their GPUs."""

import time

import pytest
import torch
import torch.distributed as dist

import rsccl
from harness.checks import same
from harness.rank import Rank, move_to_store, take_first_gpu
from rsccl import _launcher, _native

pytestmark = pytest.mark.gpu


def _first_receive(me):
    group, tensor = dist.new_group(), me.tensor([7 * me.rank])
    dist.all_reduce(me.tensor([1]))
    if me.rank == 0:
        dist.irecv(tensor, 1, group)
    # The receive has returned although its sender has made no call on the group.
    dist.all_reduce(torch.zeros(1))
    if me.rank == 1:
        time.sleep(0.5)
        dist.send(tensor, 0, group)
    torch.cuda.synchronize()
    same(tensor, [7])
    dist.destroy_process_group(group)


def test_a_first_receive_is_on_its_stream_when_it_returns(ranks, shared_gpu):
    ranks(2, "cuda").run(_first_receive)
    shared_gpu(2).run(_first_receive)


def _first_cuda_calls(me):
    comm, tensor = rsccl.Communicator.of(), me.tensor([1.0])
    dist.all_reduce(tensor)
    comm.all_reduce(comm.empty(1).copy_(tensor), out=tensor, algo="two_shot")
    (dist.recv if me.rank else dist.send)(tensor.add_(me.rank), 1 - me.rank)
    same(tensor, [4])


def test_nothing_after_joining_needs_the_store(launch):
    ranks, server = launch(2, "cuda", None), _launcher.serve_store()
    ranks.run(move_to_store, server.port)
    ranks.run(Rank.init)
    del server
    ranks.run(_first_cuda_calls)


def _exchange(me, peers, group, as_batch=True):
    inboxes = {peer: me.tensor([0]) for peer in peers}
    calls = []
    for peer in peers:
        pair = [(dist.irecv, inboxes[peer]), (dist.isend, me.tensor([10 * me.rank + peer]))]
        calls += [dist.P2POp(*call, peer, group) for call in pair[:: 1 if me.rank < peer else -1]]
    if as_batch:
        works = dist.batch_isend_irecv(calls)
    else:
        works = [call.op(call.tensor, call.peer, group) for call in calls]
    for work in works:
        work.wait()
    same(list(inboxes.values()), [[10 * peer + me.rank] for peer in peers])


def _batches_then_a_mix(me):
    group, others = dist.new_group(), [peer for peer in range(me.size) if peer != me.rank]
    dist.all_reduce(me.tensor([1]))
    _exchange(me, others, group)
    with torch.profiler.profile() as profile:
        _exchange(me, others, group)
    kernels = [event for event in profile.events() if event.name.startswith("ncclDevKernel")]
    for singles in ([0], [], [1, 2], []):
        _exchange(me, others, group, as_batch=me.rank not in singles)
    dist.destroy_process_group(group)
    return len(kernels)


def test_a_batch_is_one_kernel_and_still_meets_single_calls(ranks):
    assert ranks(3, "cuda").run(_batches_then_a_mix) == [1] * 3


def _sum(me, group=None):
    tensor = me.tensor([me.rank + 1.0])
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def _across_hosts(me):
    me.init(pg_options=rsccl.Options(algorithm="two_shot"))
    with pytest.raises(dist.DistBackendError, match="all on one host"):
        rsccl.Communicator.of().all_reduce(me.tensor([1.0]), algo="two_shot")
    return _sum(me)


def test_a_group_across_hosts_skips_its_kernel_and_may_have_several_roots(launch):
    def environment(rank):
        return {"RSCCL_HOST_ID": str(rank), "TORCH_NCCL_RANKS_PER_ROOT": "2"}

    assert launch(3, "cuda", None, env=environment).run(_across_hosts) == [6] * 3


def _left_out_twice(me):
    me.init(device_id=me.device)
    children = [dist.split_group(split_ranks=[[1, 2]]) for _ in range(2)]
    return [_sum(me, child) for child in children if me.rank > 0] + [_sum(me)]


def test_a_rank_that_is_left_out_takes_part_in_each_split_once(ranks):
    assert ranks(3, "cuda", None).run(_left_out_twice) == [[6], [5, 5, 6], [5, 5, 6]]


def _nccl_on_a_shared_gpu(me):
    take_first_gpu(me)
    tensor = me.tensor([me.rank + 1.0])
    rsccl.Communicator.of().all_reduce(tensor, algo="nccl")
    return tensor.item(), dist.group.WORLD._get_backend(me.device)._comm_ptr() != 0


def test_nccl_serves_a_shared_gpu_where_it_is_told_to(launch, mps_client):
    if _native.nccl_version() < (2, 30, 3):
        pytest.skip("needs NCCL 2.30.3")
    sharing = _launcher.nccl_sharing_environment(8)
    ranks = launch(2, env={**sharing, **mps_client, "NCCL_SOCKET_IFNAME": "lo"})
    assert ranks.run(_nccl_on_a_shared_gpu) == [(3, True)] * 2


def _wait_in_many_groups(me):
    take_first_gpu(me)
    groups = [dist.new_group() for _ in range(4)]
    tensors = [torch.ones(4 << 20, device="cuda") for _ in groups]
    square = torch.ones(4096, 4096, device="cuda", dtype=torch.bfloat16)
    for is_late in (False, me.rank == 1):
        torch.cuda.synchronize()
        dist.barrier()
        if is_late:
            time.sleep(0.5)
        if is_late or tensors[0][0] == 1:
            # Its blocks each take a whole multiprocessor.
            square @ square
        for tensor, group in zip(tensors, groups, strict=True):
            dist.all_reduce(tensor, group=group, async_op=True)
    torch.cuda.synchronize()
    return [tensor.unique().item() for tensor in tensors]


def test_the_waiting_kernels_of_several_groups_leave_room_for_a_late_rank(launch, mps_client):
    if not mps_client:
        pytest.skip("needs --mps")
    ranks = launch(2, env={**mps_client, "CUDA_DEVICE_MAX_CONNECTIONS": "32"}, timeout=20)
    assert ranks.run(_wait_in_many_groups) == [[4] * 4] * 2


def _free_in_turn(me):
    comm = rsccl.Communicator.of()
    tensor, total = comm.empty(1 << 20).fill_(me.rank + 1), torch.empty(1 << 20, device="cuda")
    comm.all_reduce(tensor, out=total, algo="gather_sum")
    for rank in range(me.size):
        if rank == me.rank:
            del tensor
        dist.barrier()
    return total.unique().item()


def test_ranks_free_peer_memory_in_any_order(ranks):
    assert ranks(2, "cuda").run(_free_in_turn) == [3, 3]
