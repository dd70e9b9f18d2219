"""rsccl.nvshmem on two PEs. A mistake that slipped through would end a rank's process."""

import pytest
import torch
import torch.distributed as dist

from harness.checks import same
from rsccl import nvshmem


def before_init(me):
    assert nvshmem.version()[0] == 3 and not nvshmem.is_initialized()
    x = torch.zeros(2)
    for call in [nvshmem.my_pe, nvshmem.barrier, lambda: nvshmem.all_to_all(x, x)]:
        with pytest.raises(RuntimeError, match="not running"):
            call()
    nvshmem.finalize()
    if not torch.cuda.is_available():
        with pytest.raises(RuntimeError, match="needs a GPU"):
            nvshmem.init_from_group()


def test_calls_before_init_raise(ranks):
    ranks(2).run(before_init)


def new_id(me):
    return nvshmem.unique_id()


def exchange(me):
    sent, received = nvshmem.empty((2, 1000), torch.bfloat16), nvshmem.empty(2000, torch.bfloat16)
    sent.copy_(me.tensor([[1], [2]]) + 10 * me.rank)
    if me.rank == 1:
        torch.cuda._sleep(100_000_000)
    received.zero_()
    nvshmem.all_to_all(received, sent)
    same(received.view(2, 1000), me.tensor([[1.0], [11.0]]).add(me.rank).bfloat16().expand(2, 1000))


def put_and_get(me):
    box, other = nvshmem.empty(4, torch.int64).zero_(), 1 - me.rank
    nvshmem.barrier()
    nvshmem.put(box[1:3], me.tensor([5, 6]) + me.rank, other)
    nvshmem.barrier_on_stream()
    same(box, [0, 5 + other, 6 + other, 0])
    fetched = me.tensor([0])
    nvshmem.get(fetched, box[2:3], other)
    same(fetched, [6 + me.rank])
    nvshmem.barrier()
    nvshmem.free(box)


def signals(me):
    box, flag = nvshmem.empty(1).zero_(), nvshmem.empty(1, torch.int64).zero_()
    gift, seen = me.tensor([7.0]), me.tensor([0.0])
    nvshmem.barrier()
    if me.rank == 0:
        torch.cuda._sleep(100_000_000)
        nvshmem.signal(flag, 2, 1)
        nvshmem.put(box, gift, 1)
        nvshmem.signal(flag, 3, 1, add=True)
    else:
        nvshmem.wait_signal(flag, 5)
        same((seen.copy_(box), flag), ([7], [5]))
    nvshmem.barrier()


def mistakes(me):
    first, second, outside = nvshmem.empty(4), nvshmem.empty(4), me.tensor([0.0] * 4)
    for kind, words, call in [
        (RuntimeError, "running already", nvshmem.init_from_group),
        (ValueError, r"\[4, 8\] bytes", lambda: nvshmem.empty(me.rank + 1)),
        (ValueError, "PE 0 asked for a negative", lambda: nvshmem.empty(me.rank - 1)),
        (torch.OutOfMemoryError, "no room", lambda: nvshmem.empty(1 << 50)),
        (ValueError, "free alike", lambda: nvshmem.free([first, second][me.rank])),
        (ValueError, "of PE 1", lambda: nvshmem.free([first, outside][me.rank])),
        (ValueError, "called", [nvshmem.barrier, nvshmem.finalize][me.rank]),
        (ValueError, "not in the symmetric heap", lambda: nvshmem.put(outside, first, 0)),
        (ValueError, "no PE 2", lambda: nvshmem.get(outside, first, 2)),
        (ValueError, "contiguous", lambda: nvshmem.put(first[::2], outside[:2], 0)),
        (ValueError, "not cpu", lambda: nvshmem.put(first, outside.cpu(), 0)),
        (ValueError, "one int64", lambda: nvshmem.signal(first, 1, 0)),
    ]:
        with pytest.raises(kind, match=words):
            call()
    view = first[1:]
    nvshmem.free(view)
    with pytest.raises(RuntimeError, match="was freed"):
        first.data_ptr()
    with pytest.raises(ValueError, match="freed already"):
        nvshmem.free(first)
    same(second.fill_(1), [1] * 4)


def start(me):
    me.init("gloo")
    nvshmem.init_from_group()
    dist.destroy_process_group()
    same((nvshmem.my_pe(), nvshmem.n_pes()), (me.rank, 2))


def finalize(me):
    kept = nvshmem.empty(1)
    nvshmem.finalize()
    assert not nvshmem.is_initialized()
    with pytest.raises(RuntimeError, match="was freed"):
        kept.data_ptr()


@pytest.mark.gpu
@pytest.mark.parametrize("function", [exchange, put_and_get, signals, mistakes])
def test_two_pes(pes, function):
    for step in (start, function, finalize):
        pes.run(step, timeout=30)


def crowded(me, id):
    nvshmem.init(id, me.rank, 2, timeout=me.timeout)
    x, y, flag = nvshmem.empty(2), nvshmem.empty(2), nvshmem.empty(1, torch.int64)
    for call in [lambda: nvshmem.all_to_all(x, y), lambda: nvshmem.wait_signal(flag, 1)]:
        with pytest.raises(RuntimeError, match="only under MPS"):
            call()
    put_and_get(me)
    finalize(me)


@pytest.mark.gpu
def test_pes_that_cannot_run_at_once(crowded_pes):
    crowded_pes.run(crowded, *crowded_pes.run(new_id, on=[1]), timeout=40)
