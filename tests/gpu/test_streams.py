"""Stream order and tensor lifetimes. Each test stalls one stream, so that a missing dependency or
an early free gives a wrong value and not merely a lucky one."""

import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.gpu

COUNT = 1 << 18


def stall():
    """Keeps the current stream busy for about 50 ms."""
    torch.cuda._sleep(100_000_000)


def filled(value):
    return torch.full((COUNT,), float(value), device="cuda")


def values(tensor):
    return set(tensor.cpu().flatten().tolist())


def settle():
    """Loads the kernels in use, since a first launch waits for the whole device."""
    tensor = filled(1)
    stall()
    tensor[::2].copy_(tensor[::2].clone())
    dist.all_reduce(tensor)
    torch.cuda.synchronize()
    dist.barrier()


def arrive_late_on_rank_1(me):
    """Leaves rank 0's next call in flight for a while."""
    if me.rank == 1:
        for _ in range(4):
            stall()


def _slow_producer(me, async_op, strided):
    settle()
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = filled(0)[:: 2 if strided else 1]
        stall()
        tensor.fill_(me.rank + 1)
        work = dist.all_reduce(tensor, async_op=async_op)
        if async_op:
            work.wait()
        return values(tensor)


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("async_op", [False, True])
def test_a_call_waits_for_a_slow_producer(ranks, async_op, strided):
    assert ranks(2, "cuda").run(_slow_producer, async_op, strided) == [{3}, {3}]


def _slow_sender(me):
    settle()
    tensor = filled(0)
    if me.rank == 0:
        stall()
        dist.send(tensor.fill_(7), 1)
    else:
        dist.recv(tensor, 0)
    return values(tensor)


def test_a_send_waits_for_a_slow_producer(ranks):
    # The first call connects the pair, and the second does not.
    for _ in range(2):
        assert ranks(2, "cuda").run(_slow_sender) == [{7}, {7}]


def _consumer_elsewhere(me, how, strided):
    settle()
    tensor = filled(me.rank + 1)[:: 2 if strided else 1]
    arrive_late_on_rank_1(me)
    work = dist.all_reduce(tensor, async_op=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        if how == "wait":
            work.wait()
            return values(tensor.clone())
        if how == "late future":
            dist.all_reduce(filled(0), async_op=True)
        return values(work.get_future().then(lambda done: done.value()[0].clone()).wait())


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("how", ["wait", "future", "late future"])
def test_a_consumer_on_another_stream_sees_the_result(ranks, how, strided):
    assert ranks(2, "cuda").run(_consumer_elsewhere, how, strided) == [{3}, {3}]


def _dropped_in_flight(me, foreign):
    settle()
    output = torch.zeros(2 * COUNT, device="cuda")
    tensor = filled(me.rank + 1)
    if foreign:
        tensor = torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor))
    # A call ahead of it keeps this one from reading its input until rank 1 comes.
    arrive_late_on_rank_1(me)
    dist.all_reduce(torch.zeros(1, device="cuda"), async_op=True)
    dist.all_gather_into_tensor(output, tensor, async_op=True)
    del tensor
    litter = [filled(-1) for _ in range(16)]
    torch.cuda.synchronize()
    return [values(half) for half in output.chunk(2)], values(torch.stack(litter))


@pytest.mark.parametrize("foreign", [False, True], ids=["torch's memory", "DLPack memory"])
def test_a_tensor_dropped_in_flight_is_not_reused(ranks, foreign):
    assert ranks(2, "cuda").run(_dropped_in_flight, foreign) == [([{1}, {2}], {-1})] * 2


def _freed_after_a_wait_elsewhere(me):
    settle()
    tensor, side = filled(me.rank + 1), torch.cuda.Stream()
    arrive_late_on_rank_1(me)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        dist.all_reduce(tensor, async_op=True).wait()
        result = tensor.clone()
    del tensor
    litter = [filled(-1) for _ in range(16)]
    torch.cuda.synchronize()
    return values(result), values(torch.stack(litter))


def test_a_wait_on_another_stream_allows_no_early_reuse(ranks):
    assert ranks(2, "cuda").run(_freed_after_a_wait_elsewhere) == [({3}, {-1})] * 2


def _reuse_after_wait(me):
    settle()
    output, tensor = torch.zeros(2 * COUNT, device="cuda"), filled(1)
    arrive_late_on_rank_1(me)
    work = dist.all_gather_into_tensor(output, tensor, async_op=True)
    work.wait()
    before = torch.cuda.memory_stats()["active_bytes.all.current"]
    del tensor
    return before - torch.cuda.memory_stats()["active_bytes.all.current"]


def test_an_input_is_free_for_reuse_right_after_the_wait(ranks):
    assert ranks(2, "cuda").run(_reuse_after_wait) == [4 * COUNT] * 2


def _released_unasked(me):
    tensor = torch.from_dlpack(torch.utils.dlpack.to_dlpack(filled(1)))
    alive = weakref.ref(tensor)
    arrive_late_on_rank_1(me)
    dist.all_reduce(tensor, async_op=True)
    del tensor
    deadline = time.monotonic() + 30
    while alive() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    return alive() is None


def test_a_tensor_is_released_without_a_wait_or_another_call(ranks):
    assert ranks(2, "cuda").run(_released_unasked) == [True, True]


def _progress(me):
    settle()
    tensor = filled(1)
    if me.rank == 1:
        dist.recv(torch.zeros(1), 0)
    work = dist.all_reduce(tensor, async_op=True)
    work.wait()
    early = me.rank == 0 and work.is_completed()
    if me.rank == 0:
        dist.send(torch.zeros(1), 1)
    work.wait(timedelta(seconds=30))
    return early, work.is_completed(), work.exception(), work.result()[0] is tensor


def test_wait_blocks_the_stream_and_a_wait_with_a_timeout_the_thread(ranks):
    assert ranks(2, "cuda").run(_progress) == [(False, True, None, True)] * 2


def _barrier_after_gpu_work(me):
    settle()
    arrive_late_on_rank_1(me)
    work = dist.all_reduce(filled(1), async_op=True)
    stall()
    dist.barrier()
    return work.is_completed(), torch.cuda.current_stream().query()


def test_a_barrier_waits_for_the_gpu(ranks):
    assert ranks(2, "cuda").run(_barrier_after_gpu_work) == [(True, True)] * 2


def _relay(me):
    """Rank 0 hears from rank 1 only after its later send has gone round by rank 2."""
    settle()
    tensor, inbox = filled(me.rank), filled(-1)
    if me.rank == 0:
        works = [dist.irecv(inbox, 1), dist.isend(tensor, 2)]
        for work in works:
            work.wait()
    else:
        dist.recv(inbox, (me.rank + 1) % 3)
        dist.send(inbox, me.rank - 1)
    return values(inbox)


def test_traffic_to_one_peer_does_not_block_another(ranks):
    for _ in range(2):
        assert ranks(3, "cuda").run(_relay) == [{0}] * 3


def test_traffic_to_one_peer_does_not_block_another_on_a_shared_gpu(shared_gpu):
    for _ in range(2):
        assert shared_gpu(3).run(_relay) == [{0}] * 3


def _larger_than_the_mailboxes(me):
    count = 20_000_003
    pattern = (torch.arange(count, device="cuda") % 251).float()
    first, second, inbox = pattern * (me.rank + 1), pattern.clone(), torch.empty_like(pattern)
    # These two run on different streams, through the same mailboxes.
    work = dist.all_reduce(first, async_op=True)
    dist.all_reduce(second)
    work.wait()
    # One rank batches the exchange, and the other does not.
    if me.rank == 0:
        batch = [dist.P2POp(dist.isend, first, 1), dist.P2POp(dist.irecv, inbox, 1)]
        dist.batch_isend_irecv(batch)[0].wait()
    else:
        dist.recv(inbox, 0)
        dist.send(first, 0)
    return [torch.equal(got, pattern * k) for got, k in [(first, 3), (second, 2), (inbox, 3)]]


def test_tensors_larger_than_the_mailboxes_of_a_shared_gpu(shared_gpu):
    assert shared_gpu(2).run(_larger_than_the_mailboxes) == [[True] * 3] * 2
