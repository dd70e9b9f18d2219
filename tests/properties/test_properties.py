"""Every collective agrees with a one-process reference, over random types, shapes and strides."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _coalescing_manager
from trial import Trial, bits

SEED = int(os.environ.get("RSCCL_TEST_SEED", "0"))
TRIALS = {"cpu": int(os.environ.get("RSCCL_TEST_TRIALS", "40")), "cuda": 20}


def _joined(parts):
    return torch.cat([bits(part) for part in parts]).view(parts[0].dtype)


def _whole_shape(t):
    return t.shape() if t.choice.random() < 0.9 else ()


def all_reduce(t):
    shape = _whole_shape(t)
    tensor = t.tensor(t.values(shape, t.rank), t.reduced(shape))
    return dist.all_reduce(tensor, t.op, async_op=t.async_op)


def all_reduce_coalesced(t):
    tensors = [
        t.tensor(t.values(shape, t.rank, index), t.reduced(shape, index))
        for index, shape in enumerate(t.shapes(3))
    ]
    return dist.all_reduce_coalesced(tensors, t.op, async_op=t.async_op)


def reduce(t):
    shape = _whole_shape(t)
    tensor = t.tensor(t.values(shape, t.rank), t.reduced(shape) if t.rank == t.root else None)
    return dist.reduce(tensor, t.root, t.op, async_op=t.async_op)


def reduce_scatter(t):
    shapes = t.shapes(t.size)
    inputs = [t.tensor(t.values(shape, t.rank, to)) for to, shape in enumerate(shapes)]
    output = t.tensor(after=t.reduced(shapes[t.rank], t.rank))
    return dist.reduce_scatter(output, inputs, t.op, async_op=t.async_op)


def reduce_scatter_tensor(t, key=0):
    shape = t.shape()
    whole = t.tensor(_joined([t.values(shape, t.rank, to, key) for to in range(t.size)]))
    output = t.tensor(after=t.reduced(shape, t.rank, key))
    return dist.reduce_scatter_tensor(output, whole, t.op, async_op=t.async_op)


def _coalesced(t, collective):
    with _coalescing_manager(async_ops=t.async_op) as manager:
        for key in range(3):
            collective(t, key)
    return manager if t.async_op else None


def reduce_scatter_coalesced(t):
    return _coalesced(t, reduce_scatter_tensor)


def broadcast(t):
    shape = _whole_shape(t)
    tensor = t.tensor(t.values(shape, t.rank), t.values(shape, t.root))
    return dist.broadcast(tensor, t.root, async_op=t.async_op)


def all_gather(t):
    parts = [t.values(shape, rank) for rank, shape in enumerate(t.shapes(t.size))]
    outputs = [t.tensor(after=part) for part in parts]
    return dist.all_gather(outputs, t.tensor(parts[t.rank]), async_op=t.async_op)


def all_gather_into_tensor(t, key=0):
    shape = t.shape()
    parts = [t.values(shape, rank, key) for rank in range(t.size)]
    output = t.tensor(after=_joined(parts))
    return dist.all_gather_into_tensor(output, t.tensor(parts[t.rank]), async_op=t.async_op)


def all_gather_coalesced(t):
    if t.coin():
        return _coalesced(t, all_gather_into_tensor)
    shapes = list(enumerate(t.shapes(2)))
    parts = [[t.values(shape, rank, key) for key, shape in shapes] for rank in range(t.size)]
    outputs = [[t.tensor(after=part) for part in of_rank] for of_rank in parts]
    inputs = [t.tensor(part) for part in parts[t.rank]]
    return dist.all_gather_coalesced(outputs, inputs, async_op=t.async_op)


def gather(t):
    parts = [t.values(shape, rank) for rank, shape in enumerate(t.shapes(t.size))]
    outputs = [t.tensor(after=part) for part in parts] if t.rank == t.root else None
    return dist.gather(t.tensor(parts[t.rank]), outputs, t.root, async_op=t.async_op)


def scatter(t):
    parts = [t.values(shape, rank) for rank, shape in enumerate(t.shapes(t.size))]
    inputs = [t.tensor(part) for part in parts] if t.rank == t.root else None
    return dist.scatter(t.tensor(after=parts[t.rank]), inputs, t.root, async_op=t.async_op)


def _exchange(t):
    """What this rank sends to each rank, what it gets from each, and whether all are alike."""
    shapes = t.shapes(t.size * t.size)
    sent = [t.values(shapes[t.rank * t.size + to], t.rank, to) for to in range(t.size)]
    got = [t.values(shapes[by * t.size + t.rank], by, t.rank) for by in range(t.size)]
    return sent, got, len(set(shapes)) == 1


def all_to_all(t):
    sent, got, _ = _exchange(t)
    outputs = [t.tensor(after=part) for part in got]
    return dist.all_to_all(outputs, [t.tensor(part) for part in sent], async_op=t.async_op)


def all_to_all_single(t):
    sent, got, even = _exchange(t)
    splits = [None, None] if even else [[len(part) for part in side] for side in (got, sent)]
    output, whole = t.tensor(after=_joined(got)), t.tensor(_joined(sent))
    return dist.all_to_all_single(output, whole, *splits, async_op=t.async_op)


def batch_isend_irecv(t):
    sent, got, _ = _exchange(t)
    batch = [dist.P2POp(dist.isend, t.tensor(part), to) for to, part in enumerate(sent)]
    batch += [dist.P2POp(dist.irecv, t.tensor(after=part), by) for by, part in enumerate(got)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()


COLLECTIVES = [
    all_reduce,
    all_reduce_coalesced,
    reduce,
    reduce_scatter,
    reduce_scatter_tensor,
    reduce_scatter_coalesced,
    broadcast,
    all_gather,
    all_gather_into_tensor,
    all_gather_coalesced,
    gather,
    scatter,
    all_to_all,
    all_to_all_single,
    batch_isend_irecv,
]


def _wrong_trials(me, collective, seeds):
    wrong = []
    for seed in seeds:
        trial = Trial(me, seed, reduces="reduce" in collective.__name__)
        try:
            if (work := collective(trial)) is not None:
                work.wait()
        except Exception as error:
            raise AssertionError(str(trial)) from error
        try:
            trial.check()
        except AssertionError as error:
            wrong.append(f"rank {me.rank}, {trial}: {error}")
    return wrong


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize(
    ("device", "size"),
    [("cpu", size) for size in range(1, 6)]
    + [pytest.param("cuda", size, marks=pytest.mark.gpu) for size in range(1, 4)],
)
def test_it_matches_the_reference(ranks, device, size, collective):
    _check(ranks(size, device), device, collective)


@pytest.mark.gpu
@pytest.mark.parametrize("collective", COLLECTIVES)
def test_it_matches_the_reference_on_a_shared_gpu(shared_gpu, collective):
    _check(shared_gpu(3), "cuda", collective)


@pytest.mark.gpu
@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize("link", ["peer", "host"])
def test_it_matches_the_reference_in_rsccls_own_kernels(ranks, link, collective):
    _check(ranks(3, "cuda", env={"RSCCL_LOCAL_TRANSPORT": link}), "cuda", collective)


@pytest.mark.gpu
@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize("hosts", [(0, 1), (0, 1, 2), (0, 1, 0)], ids=str)
def test_it_matches_the_reference_over_tcp(ranks, hosts, collective):
    _check(ranks(len(hosts), "cuda", hosts=hosts), "cuda", collective)


def _check(ranks, device, collective):
    first = ((SEED * 10 + ranks.size) * 100 + COLLECTIVES.index(collective)) * 100_000
    seeds = range(first, first + TRIALS[device])
    wrong = ranks.run(_wrong_trials, collective, seeds)
    assert not any(wrong), "\n".join(line for lines in wrong for line in lines)
