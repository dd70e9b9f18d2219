"""Torch's symmetric memory on an rsccl group.

torchrun --nproc-per-node 2 examples/api/symmetric_memory.py

TORCH_SYMMMEM=NCCL chooses the NCCL flavour, which needs torch 2.16.
"""

import os

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
# With a device the group connects at once, and so has a communicator to lend.
dist.init_process_group("rsccl", device_id=device)
rank, size = dist.get_rank(), dist.get_world_size()

mine = symm_mem.empty(1024, device=device).fill_(rank)
memory = symm_mem.rendezvous(mine, dist.group.WORLD)
dist.barrier()
neighbour = memory.get_buffer((rank + 1) % size, mine.shape, mine.dtype)
assert (neighbour == (rank + 1) % size).all()
print(f"rank {rank} read {neighbour[0].item()} from its neighbour's memory")
dist.barrier()
del neighbour, memory, mine
dist.destroy_process_group()
