"""Which stream a Communicator's call runs on. Stalls expose any missing dependency."""

import pytest
import torch

import rsccl
from harness.checks import same

pytestmark = pytest.mark.gpu


def stall():
    torch.cuda._sleep(100_000_000)


def warmed(me):
    """A first launch waits for the whole device, which would hide any fault of order."""
    comm, x = rsccl.Communicator.of(), me.tensor([0.0])
    comm.stream = None
    stall()
    comm.all_reduce(x.fill_(1).clone())
    torch.cuda.synchronize()
    comm.barrier()
    return comm, x


def choices(me, replaced):
    comm, x = warmed(me)
    own = comm.stream
    if replaced:
        comm.stream = mine = torch.cuda.Stream()
        assert comm.stream == mine != own
    for async_op in (False, True):
        for use_comm_stream in (None, False, True):
            with torch.cuda.stream(torch.cuda.Stream()):
                stall()
                x.fill_(me.rank + 1)
                work = comm.all_reduce(x, async_op=async_op, use_comm_stream=use_comm_stream)
                is_aside = not comm.stream.query()
                if async_op:
                    work.wait()
                seen = (x.item(), is_aside)
            expected = (3, async_op if use_comm_stream is None else use_comm_stream)
            assert seen == expected, f"{async_op=}, {use_comm_stream=}: {seen} is not {expected}"
            torch.cuda.synchronize()
    comm.stream = None
    assert comm.stream == own


@pytest.mark.parametrize("replaced", [False, True])
def test_each_call_runs_on_the_stream_that_it_chose(ranks, replaced):
    ranks(2, "cuda").run(choices, replaced, timeout=40)


def cupy_arrays(me):
    cupy = pytest.importorskip("cupy")
    comm, _ = warmed(me)
    for stream in (cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)):
        for async_op in (False, True):
            with stream:
                x, out = cupy.asarray([me.rank + 1.0] * 4), cupy.asarray([0.0] * 4)
                if me.rank == 1:
                    with torch.cuda.stream(rsccl._arrays.own_stream(x)):
                        stall()
                work = comm.all_reduce(x, out=out, async_op=async_op)
                if async_op:
                    work.wait()
                seen = out.get(stream).tolist()
            assert seen == [3] * 4, f"{stream}, {async_op=}: {seen}"
    with pytest.raises(ValueError, match="mix libraries"):
        comm.all_reduce(me.tensor([0.0] * 4, torch.float64), out=out)
    comm.stream = stream
    same(comm.stream.cuda_stream, stream.ptr)
    x = cupy.asarray([[me.rank, 7], [me.rank, 8]])
    comm.broadcast(x[:, 0], 1, use_comm_stream=True)
    comm.stream = None
    same(x.tolist(), [[1, 7], [1, 8]])


def test_cupy_arrays_follow_cupys_current_stream(ranks):
    ranks(2, "cuda").run(cupy_arrays, timeout=40)
