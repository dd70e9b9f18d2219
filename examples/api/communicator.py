"""Collectives on NumPy arrays, with no process group.

torchrun --nproc-per-node 2 examples/api/communicator.py
"""

import numpy as np
import torch.distributed as dist

import rsccl

store, rank, size = next(dist.rendezvous("env://"))
with rsccl.Communicator.from_store(dist.PrefixStore("example", store), rank, size) as comm:
    mine, total = np.full(4, rank + 1.0), np.empty(4)
    comm.all_reduce(mine, out=total)
    assert (total == size * (size + 1) / 2).all()

    with comm.split([range(0, size, 2), range(1, size, 2)]) as half:
        members = np.empty(half.size, dtype=np.int64)
        half.all_gather(members, np.array([rank]), async_op=True).wait()
        assert tuple(members) == half.global_ranks
    print(f"rank {rank}: the total is {total[0]}, and my half is {members}")
