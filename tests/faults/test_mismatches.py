import pytest
import torch
import torch.distributed as dist

from faults.common import LAYOUTS, all_reduce, caught, expect, new_group
from harness import Ranks


def _sum(count=1000, dtype=torch.float32, **how):
    dist.all_reduce(torch.ones(count, dtype=dtype), **how)


def _exchange(me, is_odd):
    expected = [2] * me.size
    expected[0] += is_odd
    dist.all_to_all_single(torch.empty(sum(expected)), torch.ones(2 * me.size), expected)


def _gather(me, is_odd):
    counts = [3, 2, 2] if is_odd else [2, 3, 2]
    dist.all_gather([torch.empty(count) for count in counts], torch.ones(counts[me.rank]))


# What a rank calls, given whether it is the odd one; and what the error must show.
CASES = {
    "count": (lambda me, odd: _sum(1008 if odd else 1000), ["1000 x float32", "1008 x float32"]),
    "large count": (lambda me, odd: _sum(3_000_000 + odd), ["3000000 x", "3000001 x"]),
    "empty": (lambda me, odd: _sum(0 if odd else 5), ["(0 x float32", "(5 x float32"]),
    "reduction": (
        lambda me, odd: _sum(op=dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM),
        ["SUM", "MAX"],
    ),
    "dtype": (
        lambda me, odd: _sum(dtype=torch.int32 if odd else torch.float32),
        ["x float32", "x int32"],
    ),
    "root": (lambda me, odd: dist.broadcast(torch.ones(4), int(odd)), ["root 0", "root 1"]),
    "collective": (lambda me, odd: dist.barrier() if odd else _sum(), ["barrier", "all_reduce"]),
    "uneven parts": (_gather, ["all_gather", "uneven parts"]),
}


def _call(me, case):
    CASES[case][0](me, me.rank == 1)


def _with_new_group(me, function, *args):
    me.init()
    return caught(me, function, *args), caught(me, all_reduce)


@pytest.fixture(scope="module", params=["shm", "tcp"])
def three(request, tmp_path_factory):
    """Ranks that outlive their failed groups, since starting them would be most of the time."""
    traces = {"RSCCL_TRACE_DIR": str(tmp_path_factory.mktemp("traces"))}
    ranks = Ranks(3, backend=None, env=lambda rank: traces | LAYOUTS[request.param](rank))
    yield ranks
    ranks.kill()


@pytest.mark.parametrize("case", CASES)
def test_every_rank_is_shown_both_sides_and_then_fails_fast(three, case):
    three.reset()
    first, second = zip(*three.run(_with_new_group, _call, case), strict=True)
    expect(first + second, "group 0: ", "rank 1", *CASES[case][1])


def _unlike_splits(me):
    _exchange(me, me.rank == 1)
    dist.barrier()


def _unlike_transfer(me):
    if me.rank == 0:
        dist.send(torch.ones(8), 1)
    elif me.rank == 1:
        dist.recv(torch.empty(6), 0)
    dist.barrier()


@pytest.mark.parametrize("program", [_unlike_splits, _unlike_transfer])
def test_a_pair_that_disagrees_fails_the_whole_group(three, program):
    three.reset()
    first, _ = zip(*three.run(_with_new_group, program), strict=True)
    expect(first, "rank 0", "rank 1")


def test_a_subgroup_names_global_ranks_and_fails_alone(launch):
    ranks = launch(3)
    ranks.run(new_group, "pair", [1, 2])
    ranks.start(caught, all_reduce, 4, "pair", on=[1])
    ranks.start(caught, all_reduce, 5, "pair", on=[2])
    expect(
        ranks.results(on=[1, 2]), "group 1: ", "rank 0 (global rank 1)", "rank 1 (global rank 2)"
    )
    assert ranks.run(all_reduce) == [3, 3, 3]
