"""Long runs with more ranks than cores: memory stays flat, and no alarm is raised.

SOAK_OPERATIONS=1000000 pytest tests/faults/test_soak.py -s
"""

import ctypes
import gc
import os
import random

import pytest
import torch.distributed as dist

from faults.common import LAYOUTS, excess, holdings
from faults.workload import KINDS, Step, perform, prepare
from harness.rank import destroy

OPERATIONS = int(os.environ.get("SOAK_OPERATIONS", "20000"))
GROUPS = 500
RANKS = min(len(os.sched_getaffinity(0)), 3) + 1
MIB = 1 << 20


def _crowd(me):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: RANKS - 1])
    me.init()


def _memory():
    """Resident bytes, less what the allocator holds for no reason."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("RssAnon"))


def _operation(me, index, rng):
    elements = 100_000 if index < len(KINDS) else rng.randint(1, 300)
    kind = KINDS[index % len(KINDS)]
    step = Step(kind, elements, is_async=rng.random() < 0.3, root=rng.randrange(me.size))
    return prepare(step, index, me.rank, me.size)


def _operations(me, count, seed):
    rng = random.Random(seed)
    repertoire = me.cached("repertoire", lambda: [_operation(me, n, rng) for n in range(1000)])
    for _ in range(count):
        rng.choice(repertoire)()
    return _memory()


def _groups(me, count, seed):
    rng = random.Random(seed)
    for index in range(count):
        members = sorted(rng.sample(range(me.size), rng.randint(2, me.size)))
        group = dist.new_group(members)
        step = Step(rng.choice(KINDS), 100, is_async=rng.random() < 0.5)
        if me.rank in members:
            perform(step, index, members.index(me.rank), len(members), group)
            dist.destroy_process_group(group)
    dist.barrier()
    return _memory()


@pytest.mark.parametrize("layout", ["shm", "pairs"])
@pytest.mark.parametrize(
    ("work", "warm_up", "count"),
    [(_operations, 5000, OPERATIONS), (_groups, 50, GROUPS)],
    ids=["operations", "groups"],
)
def test_memory_stays_flat_and_no_alarm_is_raised(launch, traces, layout, work, warm_up, count):
    ranks = launch(RANKS, backend=None, env=LAYOUTS[layout])
    baselines = ranks.run(holdings)
    ranks.run(_crowd)
    before = ranks.run(work, warm_up, 0)
    for tenth in range(1, 11):
        after = ranks.run(work, count // 10, tenth, timeout=120 + count / 500)
        growth = [late - early for early, late in zip(before, after, strict=True)]
        print(f"after {count // 10 * tenth}, each rank's growth in KiB:", [n >> 10 for n in growth])
        assert max(growth) < MIB

    ranks.run(destroy)
    for rank, baseline in enumerate(baselines):
        assert ranks.run(excess, baseline, on=[rank]) == [{}]
        assert ranks.output(rank) == ""
    assert not traces.exists()
