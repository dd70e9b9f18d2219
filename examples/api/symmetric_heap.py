"""An all-to-all through NVSHMEM.

torchrun --nproc-per-node 2 examples/api/symmetric_heap.py
"""

import os

import torch
import torch.distributed as dist

from rsccl import nvshmem

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("rsccl")
nvshmem.init_from_group()
me, size = nvshmem.my_pe(), nvshmem.n_pes()

sent, received = nvshmem.empty(size, torch.int32), nvshmem.empty(size, torch.int32)
sent.copy_(torch.arange(size) + 100 * me)
nvshmem.all_to_all(received, sent)
assert received.tolist() == [100 * pe + me for pe in range(size)]
print(f"PE {me} received {received.tolist()}")

nvshmem.free(sent)
nvshmem.free(received)
nvshmem.finalize()
dist.destroy_process_group()
