"""rsccl.Communicator's calls, against values worked out by hand."""

import doctest
import gc
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist

import rsccl
from harness.checks import counting, same
from rsccl import _communicator


def every_call(me, async_op):
    comm, rank = rsccl.Communicator.of(), me.rank
    same((comm.rank, comm.size), (rank, 2))

    def call(method, *args, **kwargs):
        work = method(*args, async_op=async_op, **kwargs)
        assert (work is not None) == async_op, f"{method.__name__} returned {work}"
        if work is not None:
            work.wait()

    def mine():
        return me.tensor([1.0, 2.0]) + 10 * rank

    def blank(count):
        return me.tensor([-1.0] * count)

    x, out = mine(), blank(2)
    call(comm.all_reduce, x, out=out)
    same((x, out), (mine(), [12, 14]))
    call(comm.all_reduce, x, dist.ReduceOp.MAX)
    same(x, [11, 12])
    call(comm.all_reduce, x, dist._make_nccl_premul_sum(0.25))
    same(x, [5.5, 6])

    x, out = mine(), blank(2)
    call(comm.reduce, x, 1, out=out)
    same((x, out), (mine(), [12, 14] if rank == 1 else blank(2)))
    call(comm.reduce, x, 0, dist.ReduceOp.PRODUCT)
    same(x, [11, 24] if rank == 0 else mine())

    x, out = mine(), blank(2)
    call(comm.broadcast, x, 1, out=out)
    same((x, out), (mine(), [11, 12]))
    call(comm.broadcast, x, 0)
    same(x, [1, 2])

    whole, parts = blank(4), [blank(1), blank(2)]
    call(comm.all_gather, whole, mine())
    call(comm.all_gather, parts, mine()[: rank + 1])
    same((whole, parts), ([1, 2, 11, 12], [[1], [11, 12]]))

    whole, part = blank(4), blank(1)
    call(comm.gather, whole, mine(), 1)
    same(whole, [1, 2, 11, 12] if rank == 1 else blank(4))
    call(comm.scatter, part, mine() if rank == 1 else None, 1)
    same(part, [11 + rank])
    call(comm.reduce_scatter, part, mine(), dist.ReduceOp.AVG)
    same(part, [6 + rank])

    out, uneven = blank(2), blank([1, 3][rank])
    call(comm.all_to_all, out, mine())
    call(comm.all_to_all, uneven, mine(), [[0, 1], [2, 1]][rank], [[0, 2], [1, 1]][rank])
    same((out, uneven), ([1 + rank, 11 + rank], [[11], [1, 2, 12]][rank]))

    x = mine()
    call(comm.send if rank == 0 else comm.recv, x, 1 - rank, tag=3)
    same(x, [1, 2])
    x = mine()
    call(comm.transfer, x, 1, 0)
    call(comm.transfer, x, 1, 1)
    same(x, [11, 12])
    call(comm.barrier)


@pytest.mark.parametrize("async_op", [False, True])
def test_every_call(ranks, device, async_op):
    ranks(2, device).run(every_call, async_op)


def views_and_sparse_tensors(me):
    comm = rsccl.Communicator.of()
    x, out = me.tensor([1, 2, 3, 4]), me.tensor([0, 0, 0, 0])
    comm.all_reduce(x[::2], out=out[1::2])
    same((x, out), ([1, 2, 3, 4], [0, 2, 0, 6]))
    comm.all_reduce(x[:3], out=x[1:])
    same(x, [1, 2, 4, 6])
    sparse = torch.eye(2)[me.rank].to_sparse()
    comm.all_reduce(sparse)
    same(sparse.to_dense(), [1, 1])


def test_views_and_sparse_tensors(ranks, device):
    ranks(2, device).run(views_and_sparse_tensors)


def refusals(me):
    comm, x = rsccl.Communicator.of(), torch.ones(4)
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(4)
    frozen = np.ones(4)
    frozen.flags.writeable = False
    with counting() as counts:
        for kind, words, call in [
            (ValueError, "room for 3", lambda: comm.all_reduce(x, out=torch.ones(3))),
            (ValueError, "mix", lambda: comm.all_reduce(x, out=x.double())),
            (ValueError, "no algorithm is called", lambda: comm.all_reduce(x, algo="best")),
            (RuntimeError, "for CUDA tensors", lambda: comm.all_reduce(x, algo="ring")),
            (ValueError, "root is rank 2", lambda: comm.broadcast(x, 2)),
            (ValueError, "no rank -1", lambda: comm.transfer(x, 0, -1)),
            (ValueError, "plain tensors", lambda: comm.all_reduce(fake)),
            (ValueError, "read-only", lambda: comm.all_reduce(frozen)),
            (ValueError, "negative stride", lambda: comm.all_reduce(np.ones(4)[::-1])),
            (TypeError, "not float", lambda: comm.all_reduce(1.0)),
        ]:
            with pytest.raises(kind, match=words):
                call()
    same(counts, {})
    comm.all_reduce(frozen, out=x.double())


def test_bad_calls_send_nothing(ranks):
    ranks(2).run(refusals)


def numpy_arrays(me):
    comm = rsccl.Communicator.of()
    x = np.arange(6, dtype=np.int16).reshape(2, 3)
    comm.all_reduce(x[:, 1])
    same(x.tolist(), [[0, 2, 2], [3, 8, 5]])
    parts = [np.zeros(1), torch.zeros(1, dtype=torch.float64)]
    source = np.array([me.rank + 1.0])
    alive = weakref.ref(source)
    work = comm.all_gather(parts, source, async_op=True)
    del source
    work.wait()
    same([part.item() for part in parts], [1, 2])
    del work
    gc.collect()
    assert alive() is None


def test_numpy_arrays(ranks):
    ranks(2).run(numpy_arrays)


def test_the_docstring_runs(ranks):
    ranks(2).run(run_docstring)


def run_docstring(me):
    failed, attempted = doctest.testmod(_communicator)
    assert attempted and not failed
