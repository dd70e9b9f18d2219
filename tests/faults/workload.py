"""Operations whose right results are known, for the chaos run and the soak."""

import dataclasses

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


def perform(step, salt, rank, size, group=None):
    """Runs `step` on inputs that depend on `salt`, and checks what comes out."""
    ramp = torch.arange(step.count, dtype=step.dtype) % 251 + salt % 1000
    mine, total = ramp + rank, ramp * size + size * (size - 1) // 2
    how = {"group": group, "async_op": step.is_async}
    if step.kind == "all_reduce":
        reduce = dist.ReduceOp.MAX if step.takes_maximum else dist.ReduceOp.SUM
        output, expected = mine, ramp + size - 1 if step.takes_maximum else total
        works = [dist.all_reduce(output, reduce, **how)]
    elif step.kind == "broadcast":
        output, expected = mine, ramp + step.root
        works = [dist.broadcast(output, group_src=step.root, **how)]
    elif step.kind == "all_gather":
        expected = torch.cat([ramp + other for other in range(size)])
        output = torch.zeros_like(expected)
        works = [dist.all_gather_into_tensor(output, mine, **how)]
    elif step.kind == "reduce_scatter":
        output, expected = torch.zeros_like(mine), total + size * rank
        parts = torch.cat([mine + other for other in range(size)])
        works = [dist.reduce_scatter_tensor(output, parts, **how)]
    elif step.kind == "all_to_all":
        expected = torch.cat([ramp + other + 10 * rank for other in range(size)])
        output, parts = torch.zeros_like(expected), [mine + 10 * other for other in range(size)]
        works = [dist.all_to_all_single(output, torch.cat(parts), **how)]
    elif step.kind == "ring":
        output, expected = torch.zeros_like(mine), ramp + (rank - 1) % size
        works = [
            dist.isend(mine, group=group, group_dst=(rank + 1) % size),
            dist.irecv(output, group=group, group_src=(rank - 1) % size),
        ]
    else:
        output = expected = mine
        works = [dist.barrier(**how)]
    for work in filter(None, works):
        work.wait()
    if not torch.equal(output, expected):
        raise WrongValueError(f"{step} gave {output}, not {expected}")
