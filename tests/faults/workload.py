"""Operations whose right results are known, for the chaos run and the soak."""

import dataclasses
from functools import partial

import torch
import torch.distributed as dist

COLLECTIVES = ["all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "barrier"]
KINDS = [*COLLECTIVES, "ring"]


class WrongValueError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Step:
    kind: str
    count: int
    is_async: bool = False
    root: int = 0
    dtype: torch.dtype = torch.float32
    takes_maximum: bool = False


def prepare(step, salt, rank, size, group=None):
    """A function that runs `step`, on inputs that depend on `salt`, and checks what comes out."""
    ramp = torch.arange(step.count, dtype=step.dtype) % 251 + salt % 1000
    mine, total = ramp + rank, ramp * size + size * (size - 1) // 2
    how = {"group": group, "async_op": step.is_async}
    if step.kind == "all_reduce":
        reduce = dist.ReduceOp.MAX if step.takes_maximum else dist.ReduceOp.SUM
        expected = ramp + size - 1 if step.takes_maximum else total
        calls = [partial(dist.all_reduce, op=reduce, **how)]
    elif step.kind == "broadcast":
        expected = ramp + step.root
        calls = [partial(dist.broadcast, group_src=step.root, **how)]
    elif step.kind == "all_gather":
        expected = torch.cat([ramp + other for other in range(size)])
        calls = [lambda output: dist.all_gather_into_tensor(output, mine, **how)]
    elif step.kind == "reduce_scatter":
        expected, parts = total + size * rank, torch.cat([mine + other for other in range(size)])
        calls = [lambda output: dist.reduce_scatter_tensor(output, parts, **how)]
    elif step.kind == "all_to_all":
        expected = torch.cat([ramp + other + 10 * rank for other in range(size)])
        parts = torch.cat([mine + 10 * other for other in range(size)])
        calls = [lambda output: dist.all_to_all_single(output, parts, **how)]
    elif step.kind == "ring":
        expected = ramp + (rank - 1) % size
        calls = [
            lambda output: dist.isend(mine, group=group, group_dst=(rank + 1) % size),
            partial(dist.irecv, group=group, group_src=(rank - 1) % size),
        ]
    else:
        expected = mine
        calls = [lambda output: dist.barrier(**how)]
    before = mine if mine.shape == expected.shape else torch.zeros_like(expected)

    def run():
        output = before.clone()
        for work in filter(None, [call(output) for call in calls]):
            work.wait()
        if not torch.equal(output, expected):
            raise WrongValueError(f"{step} gave {output}, not {expected}")

    return run


def perform(*what):
    prepare(*what)()
